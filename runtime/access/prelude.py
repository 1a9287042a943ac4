"""The types and constants of OpenCL C, which the libclang wheel ships no header for."""

import math
from collections.abc import Mapping

GLOBAL_MEM_FENCE = 2

_SCALARS = ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "half", "float", "double"]
_LANES = (2, 3, 4, 8, 16)
NUMBER_TYPES = [f"{scalar}{lanes}" for scalar in _SCALARS for lanes in ("", *_LANES)]
_POINTER_SIZED = {"size": "ulong", "ptrdiff": "long", "intptr": "long", "uintptr": "ulong"}

_FIXED = f"""
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef unsigned char uchar; typedef unsigned short ushort;
typedef unsigned int uint; typedef unsigned long ulong;
typedef ulong size_t; typedef long ptrdiff_t; typedef long intptr_t; typedef ulong uintptr_t;
typedef uint cl_mem_fence_flags;
typedef enum memory_scope {{ memory_scope_work_item, memory_scope_work_group, memory_scope_device,
    memory_scope_all_svm_devices, memory_scope_all_devices = memory_scope_all_svm_devices, memory_scope_sub_group }}
    memory_scope;
typedef enum memory_order {{ memory_order_relaxed, memory_order_acquire, memory_order_release,
    memory_order_acq_rel, memory_order_seq_cst }} memory_order;
typedef int clk_profiling_info; typedef int kernel_enqueue_flags_t; typedef struct {{ int n; }} ndrange_t;
#if __OPENCL_C_VERSION__ >= 120 || defined(__OPENCL_CPP_VERSION__)
int printf(__constant const char *, ...);
#endif
#define NULL ((void *)0)
#define ATOMIC_VAR_INIT(x) (x)
#define ATOMIC_FLAG_INIT 0
#define __kernel_exec(x, type) __kernel __attribute__((work_group_size_hint(x, 1, 1), vec_type_hint(type)))
#define kernel_exec __kernel_exec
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
#define FLT_RADIX 2
#define DBL_RADIX 2
#define HALF_RADIX 2
#define MAXFLOAT FLT_MAX
#define HUGE_VALF INFINITY
#define HUGE_VAL (1.0 / 0.0)
#define INFINITY (1.0f / 0.0f)
#define NAN (0.0f / 0.0f)
#define __builtin_astype(x, type) tandem_cannot_follow_this
"""

# libclang declares the built-in functions of these only if their macros are defined.
_FEATURES = """
    __opencl_subgroup_builtins __opencl_c_work_group_collective_functions __opencl_c_named_address_space_builtins
    __opencl_c_atomic_order_acq_rel __opencl_c_atomic_order_seq_cst __opencl_c_atomic_scope_device
    __opencl_c_atomic_scope_all_devices __opencl_c_read_write_images __opencl_c_integer_dot_product_input_4x8bit
    __opencl_c_integer_dot_product_input_4x8bit_packed __opencl_c_ext_fp32_global_atomic_add
    __opencl_c_ext_fp32_local_atomic_add __opencl_c_ext_fp32_global_atomic_min_max
    __opencl_c_ext_fp32_local_atomic_min_max __opencl_c_ext_fp64_global_atomic_add __opencl_c_ext_fp64_local_atomic_add
    __opencl_c_ext_fp64_global_atomic_min_max __opencl_c_ext_fp64_local_atomic_min_max cl_ext_float_atomics
    cl_khr_subgroup_extended_types cl_khr_subgroup_non_uniform_vote cl_khr_subgroup_ballot cl_khr_subgroup_shuffle
    cl_khr_subgroup_non_uniform_arithmetic cl_khr_subgroup_shuffle_relative cl_khr_subgroup_clustered_reduce
    cl_khr_subgroup_rotate cl_khr_extended_bit_ops cl_khr_integer_dot_product
"""
# Each driver has its own values for these.
_UNKNOWN_INTEGERS = "FP_ILOGB0 FP_ILOGBNAN"

# libclang folds floats into integer constants, so these need their true values.
_MATH = {
    "E": math.e, "LOG2E": math.log2(math.e), "LOG10E": math.log10(math.e), "LN2": math.log(2), "LN10": math.log(10),
    "PI": math.pi, "PI_2": math.pi / 2, "PI_4": math.pi / 4, "1_PI": 1 / math.pi, "2_PI": 2 / math.pi,
    "2_SQRTPI": 2 / math.sqrt(math.pi), "SQRT2": math.sqrt(2), "SQRT1_2": math.sqrt(0.5),
}  # fmt: skip
_LIMITS = ["DIG", "MANT_DIG", "MAX_10_EXP", "MAX_EXP", "MIN_10_EXP", "MIN_EXP", "MAX", "MIN", "EPSILON"]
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
    lines = [_FIXED, *(f"#define {name} 1" for name in _FEATURES.split())]
    lines += [f"#define {name} tandem_as_int()" for name in _UNKNOWN_INTEGERS.split()]
    for scalar in _SCALARS:
        lines += [f"typedef {scalar} {scalar}{n} __attribute__((ext_vector_type({n})));" for n in _LANES]
        # In libclang's tree a real reinterpretation looks like a conversion. Make it an unknown.
        for name in (scalar, *(f"{scalar}{n}" for n in _LANES)):
            lines.append(f"{name} tandem_as_{name}(void);\n#define as_{name}(x) ((void)+(x), tandem_as_{name}())")
    lines += [f"#define as_{name}_t as_{same}" for name, same in _POINTER_SIZED.items()]
    for ending, suffix in (("", ""), ("_F", "f"), ("_H", "h")):
        lines += [f"#define M_{name}{ending} {value!r}{suffix}" for name, value in _MATH.items()]
    for ours, clangs in (("FLT", "FLT"), ("DBL", "DBL"), ("HALF", "FLT16")):
        lines += [f"#define {ours}_{limit} __{clangs}_{limit}__" for limit in _LIMITS]
    lines += [f"#define CLK_{name} {bits}" for name, bits in _SAMPLER_BITS.items()]
    lines += [f"#define CL_VERSION_{v // 100}_{v // 10 % 10} {v}" for v in (100, 110, 120, 200, 300)]
    return "\n".join(lines) + "\n" + definitions(macros)


def definitions(macros: Mapping[str, str | None]) -> str:
    return "".join(
        f"#undef {name}\n" + f"#define {name} {body}\n" * (body is not None) for name, body in macros.items()
    )
