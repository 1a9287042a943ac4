"""The types and constants of OpenCL C, which the libclang wheel ships no header for."""

from collections.abc import Mapping

GLOBAL_MEM_FENCE = 2

_SCALARS = ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float", "double"]
_LANES = (2, 3, 4, 8, 16)

_FIXED = f"""
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef unsigned char uchar; typedef unsigned short ushort;
typedef unsigned int uint; typedef unsigned long ulong;
typedef ulong size_t; typedef long ptrdiff_t; typedef long intptr_t; typedef ulong uintptr_t;
typedef uint cl_mem_fence_flags;
typedef enum memory_scope {{ memory_scope_work_item, memory_scope_work_group, memory_scope_device,
    memory_scope_all_svm_devices, memory_scope_sub_group }} memory_scope;
typedef enum memory_order {{ memory_order_relaxed, memory_order_acquire, memory_order_release,
    memory_order_acq_rel, memory_order_seq_cst }} memory_order;
typedef int clk_profiling_info; typedef int kernel_enqueue_flags_t; typedef struct {{ int n; }} ndrange_t;
int printf(__constant const char *, ...);
#define NULL 0
#define CLK_LOCAL_MEM_FENCE 1
#define CLK_GLOBAL_MEM_FENCE {GLOBAL_MEM_FENCE}
#define CLK_IMAGE_MEM_FENCE 4
#define CHAR_BIT 8
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define CHAR_MAX 127
#define CHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-2147483647 - 1)
#define UINT_MAX 0xffffffff
#define LONG_MAX 0x7fffffffffffffffL
#define LONG_MIN (-0x7fffffffffffffffL - 1)
#define ULONG_MAX 0xffffffffffffffffUL
#define FLT_DIG 6
#define FLT_MANT_DIG 24
#define FLT_MAX_EXP 128
#define FLT_MIN_EXP (-125)
#define FLT_RADIX 2
#define DBL_DIG 15
#define DBL_MANT_DIG 53
#define DBL_MAX_EXP 1024
#define DBL_MIN_EXP (-1021)
#define __builtin_astype(x, type) tandem_cannot_follow_this
"""

# The analysis follows no floating-point values, so these need only the right types.
_MATH = ["E", "LOG2E", "LOG10E", "LN2", "LN10", "PI", "PI_2", "PI_4", "1_PI", "2_PI", "2_SQRTPI", "SQRT2", "SQRT1_2"]
_FLOATS = ["MAXFLOAT", "HUGE_VALF", "INFINITY", "NAN", "FLT_MAX", "FLT_MIN", "FLT_EPSILON"]
_DOUBLES = ["HUGE_VAL", "DBL_MAX", "DBL_MIN", "DBL_EPSILON"]
_SAMPLER_BITS = {
    "NORMALIZED_COORDS_FALSE": 0,
    "NORMALIZED_COORDS_TRUE": 1,
    "ADDRESS_NONE": 0,
    "ADDRESS_CLAMP_TO_EDGE": 2,
    "ADDRESS_CLAMP": 4,
    "ADDRESS_REPEAT": 6,
    "ADDRESS_MIRRORED_REPEAT": 8,
    "FILTER_NEAREST": 16,
    "FILTER_LINEAR": 32,
}


def prelude(macros: Mapping[str, str | None]) -> str:
    """`macros` are a device compiler's own definitions; None stands for an undefined name."""
    lines = [_FIXED]
    for scalar in _SCALARS:
        lines += [f"typedef {scalar} {scalar}{n} __attribute__((ext_vector_type({n})));" for n in _LANES]
        # In libclang's tree a real reinterpretation looks like a conversion. Make it an unknown.
        for name in (scalar, *(f"{scalar}{n}" for n in _LANES)):
            lines.append(f"{name} tandem_as_{name}(void);\n#define as_{name}(x) ((void)(x), tandem_as_{name}())")
    lines += [f"#define {name} 1.0f" for name in _FLOATS + [f"M_{name}_F" for name in _MATH]]
    lines += [f"#define {name} 1.0" for name in _DOUBLES + [f"M_{name}" for name in _MATH]]
    lines += [f"#define CLK_{name} {bits}" for name, bits in _SAMPLER_BITS.items()]
    lines += [f"#define CL_VERSION_{v // 100}_{v // 10 % 10} {v}" for v in (100, 110, 120, 200, 300)]
    for name, body in macros.items():
        lines.append(f"#undef {name}" if body is None else f"#undef {name}\n#define {name} {body}")
    return "\n".join(lines) + "\n"
