"""Building programs for one device, each once."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
import pyopencl as cl

from runtime import cache

# A successful build's log is noise here, and filters cannot be changed safely from threads.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


class BuildError(Exception):
    """Holds the compiler's log."""


def identity(device: cl.Device) -> tuple[str, ...]:
    """What a cached fact about a device's compiler depends on."""
    return device.platform.name, device.platform.version, device.name, device.driver_version


class Programs:
    def __init__(self, context: cl.Context, device: cl.Device, own_options: tuple[str, ...] = ()) -> None:
        self._context, self._device, self._own_options = context, device, own_options
        self._programs: dict[tuple[str, Sequence[str]], Future[cl.Program]] = {}
        self._kernels: dict[tuple[str, Sequence[str], str], cl.Kernel] = {}
        self._probing = threading.Lock()

    def has(self, text: str, options: tuple[str, ...], name: str) -> bool:
        return (text, options, name) in self._kernels

    def kernel(self, text: str, options: tuple[str, ...], name: str) -> cl.Kernel:
        """Kernel objects are not thread-safe: one thread at a time may set arguments and launch."""
        key = (text, options, name)
        if key not in self._kernels:
            mine: Future[cl.Program] = Future()
            if self._programs.setdefault(key[:2], mine) is mine:
                try:
                    mine.set_result(self._build(text, options + self._own_options))
                except BaseException as error:
                    mine.set_exception(error)
            try:
                self._kernels.setdefault(key, cl.Kernel(self._programs[key[:2]].result(), name))
            except cl.Error as error:
                raise BuildError(f"the driver cannot make a kernel {name}: {error}") from None
        return self._kernels[key]

    def _build(self, text: str, options: tuple[str, ...], tries: int = 3) -> cl.Program:
        # Not pyopencl's cache: a stale lock in it stalls a build for a minute. NVIDIA and PoCL
        # keep their own, and asking PoCL for a binary makes it compile every kernel.
        keep = "Intel" in self._device.platform.name
        key = (identity(self._device), text, options)
        try:
            if keep and (binary := cache.load("programs", key, bytes)):
                program = cl.Program(self._context, [self._device], [binary])
                program.build(list(options))
                return program
            program = cl.Program(self._context, text)
            program.build(list(options), cache_dir=False)  # type: ignore[arg-type]
        except cl.Error as error:
            if tries > 1 and "error:" not in str(error):  # PoCL's cache trips over others that build the same text
                return self._build(text, options, tries - 1)
            raise BuildError(_log(str(error))) from None
        if keep:
            cache.store("programs", key, bytes(program.binaries[0]))
        return program

    def run_once(self, text: str, options: tuple[str, ...], buffer: cl.Buffer) -> cl.CommandQueue:
        """Run a small kernel named `probe`, as one work-item."""
        queue = cl.CommandQueue(self._context, self._device)
        kernel = self.kernel(text, options, "probe")
        with self._probing:  # any thread that reads a kernel may get here
            kernel.set_arg(0, buffer)
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,)).wait()
        return queue

    def macros(self, names: Sequence[str], options: tuple[str, ...]) -> dict[str, str | None]:
        """How this device's compiler defines the names, by asking it."""
        entries = "".join(f'#ifdef {name}\n"=" TANDEM_TEXT({name})\n#endif\n"\\n"\n' for name in names)
        text = (
            "#define TANDEM_QUOTE(x) #x\n#define TANDEM_TEXT(x) TANDEM_QUOTE(x)\n"
            f"__constant char tandem_text[] =\n{entries};\n"
            "__kernel void probe(__global char *out) {\n"
            "    for (uint i = 0; i < sizeof tandem_text && i < (1 << 20); i++) out[i] = tandem_text[i];\n}"
        )
        answer = np.empty(1 << 20, np.uint8)
        buffer = cl.Buffer(self._context, cl.mem_flags.WRITE_ONLY, answer.nbytes)
        cl.enqueue_copy(self.run_once(text, options, buffer), answer, buffer)
        lines = answer.tobytes().partition(b"\0")[0].decode().split("\n")
        return {name: line[1:] if line else None for name, line in zip(names, lines, strict=False)}


def _log(message: str) -> str:
    """The compiler's own words, without pyopencl's wrapping."""
    noise = (
        "clBuildProgram failed",
        "Build on <",
        "(options:",
        "(source saved",
        "Compilation started",
        "Compilation failed",
    )
    lines = [line.rstrip() for line in message.splitlines() if line.strip() and not line.startswith(noise)]
    return "\n".join(lines) or message.splitlines()[0]
