"""Discovery, programs, memory and workers. The only code that imports pyopencl."""

from runtime.devices.wheels import register_intel_wheel

register_intel_wheel()
