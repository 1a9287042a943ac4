"""Reads a kernel as each device's compiler will see it, and settles on one summary for all."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from runtime.access import analyse
from runtime.access.source import Source
from runtime.access.summary import Analysis, Summary
from runtime.devices.device import Device
from runtime.devices.health import DEVICE_ERRORS
from runtime.devices.programs import BuildError
from runtime.errors import InputError


def build_failure(source: Source, refused: dict[str, str]) -> InputError:
    device, reason = min(refused.items())  # a CPU's log, if there is one: they are the clearest
    return InputError(f"{source.label} on {device}: {reason}")


def refusal(error: Exception) -> str:
    return f"it does not build:\n{error}" if isinstance(error, BuildError) else f"it has failed: {error}"


def read_kernel(source: Source, name: str, devices: Sequence[Device]) -> tuple[Summary, dict[str, str]]:
    """The summary, and the reason for each device that cannot run the kernel."""
    names = source.compiler_macros()

    def ask(device: Device) -> dict[str, str | None] | Exception:
        try:
            return device.macros(names, source.options)
        except DEVICE_ERRORS as error:
            device.health.note(error)
            return error

    with ThreadPoolExecutor(len(devices)) as pool:
        answers = list((pool.map if names else map)(ask, devices))
    refused: dict[str, str] = {}
    summaries: dict[str, Summary] = {}
    analyses: dict[str, Analysis] = {}
    for device, macros in zip(devices, answers, strict=True):
        if isinstance(macros, Exception):
            refused[device.id] = refusal(macros)
            continue
        analysis = analyses[repr(macros)] = analyses.get(repr(macros)) or analyse(source, name, macros)
        if analysis.error:  # the device's compiler has the last word
            try:
                device.resources.programs.kernel(source.text, source.options, name)
            except DEVICE_ERRORS as error:
                refused[device.id] = refusal(error)
                continue
        if analysis.summary:
            summaries[device.id] = analysis.summary
        elif analysis.error:
            refused[device.id] = f"the signature of {name} cannot be read: {analysis.error}"
        else:
            refused[device.id] = f"there is no kernel {name}; the source has {', '.join(analysis.kernels) or 'none'}"
    if not summaries:
        raise build_failure(source, refused)

    first = next(iter(summaries.values()))
    for device_id, other in summaries.items():
        if _signature(other) != _signature(first):
            refused[device_id] = "its compiler's macros give the kernel another signature"
        elif other != first:
            first = first.opaque("the devices' compilers see different code in it")
    return first, refused


def _signature(summary: Summary) -> object:
    return summary.required_local, [replace(param, align=1, pixels="") for param in summary.params]
