"""Discovery, programs, memory and workers. The only code that imports pyopencl."""

from runtime.devices.caches import load_pyopencl
from runtime.devices.pocl_cache import give_pocl_a_cache
from runtime.devices.wheels import register_intel_wheel

register_intel_wheel()
give_pocl_a_cache()
load_pyopencl()
