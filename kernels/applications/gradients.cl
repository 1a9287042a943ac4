// Conjugate gradients for a screened Poisson equation on an n x n grid, with zeros beyond its edge.

__kernel void start(__global const float *b, __global float *x, __global float *r, __global float *p) {
    int i = get_global_id(0);
    x[i] = 0;
    r[i] = b[i];
    p[i] = b[i];
}

__kernel void apply(__global const float *p, __global float *q, float screening, int n) {
    int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    float sum = (4 + screening) * p[i];
    if (x > 0) sum -= p[i - 1];
    if (x < n - 1) sum -= p[i + 1];
    if (y > 0) sum -= p[i - n];
    if (y < n - 1) sum -= p[i + n];
    q[i] = sum;
}

// The host adds up the parts.
__kernel void inner(__global const float *a, __global const float *b, __global float *parts, int count) {
    float sum = 0;
    for (int i = get_global_id(0); i < count; i += get_global_size(0)) sum += a[i] * b[i];
    parts[get_global_id(0)] = sum;
}

__kernel void add_scaled(__global float *y, __global const float *x, float by) {
    int i = get_global_id(0);
    y[i] += by * x[i];
}

__kernel void redirect(__global float *p, __global const float *r, float beta) {
    int i = get_global_id(0);
    p[i] = r[i] + beta * p[i];
}
