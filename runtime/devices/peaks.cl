// Micro-kernels that measure a device's peaks. T is a number or a vector of them.
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// Each round is 64 multiply-adds, in eight independent chains that hide each other's latency.
#define EACH(step) step(a) step(b) step(c) step(d) step(e) step(f) step(g) step(h)
#define START(x) T x = seed; seed += add;
#define ADVANCE(x) x = x * scale + add;
#define SUM(x) seed += x;
#define TWICE(code) code code

__kernel void compute(__global T *data, uint rounds)
{
    T scale = data[0], add = data[1], seed = (T)(get_global_id(0));
    EACH(START)
    for (uint round = 0; round < rounds; round++) {
        TWICE(TWICE(TWICE(EACH(ADVANCE))))
    }
    EACH(SUM)
    data[2 + get_global_id(0)] = seed;
}

// These two touch each of `data`'s elements once, from two places a work-item.
__kernel void update(__global T *data, uint half_length)
{
    size_t i = get_global_id(0);
    T first = data[i], second = data[i + half_length];
    data[i] = second;
    data[i + half_length] = first;
}

// Nothing is ever stored, which the compiler cannot know.
__kernel void scan(__global T *data, uint half_length)
{
    size_t i = get_global_id(0);
    T sum = data[i] + data[i + half_length];
    if (any(sum == (T)(-1)))
        data[i] = sum;
}
