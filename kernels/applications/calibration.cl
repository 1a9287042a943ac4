// A detector's raw counts to calibrated values, one element-wise step at a time.

__kernel void subtract(__global const float *a, __global const float *b, __global float *out) {
    int i = get_global_id(0);
    out[i] = a[i] - b[i];
}

__kernel void divide(__global const float *a, __global const float *b, __global float *out) {
    int i = get_global_id(0);
    out[i] = a[i] / b[i];
}

__kernel void linearise(__global const float *in, __global float *out, float bend) {
    int i = get_global_id(0);
    out[i] = in[i] * (1 + bend * in[i]);
}

__kernel void scale(__global const float *in, __global float *out, float by) {
    int i = get_global_id(0);
    out[i] = by * in[i];
}

__kernel void shift(__global const float *in, __global float *out, float by) {
    int i = get_global_id(0);
    out[i] = in[i] + by;
}

__kernel void limit(__global const float *in, __global float *out, float low, float high) {
    int i = get_global_id(0);
    out[i] = clamp(in[i], low, high);
}

__kernel void root(__global const float *in, __global float *out) {
    int i = get_global_id(0);
    out[i] = sqrt(in[i]);
}

__kernel void blend(__global const float *a, __global const float *b, __global float *out, float share) {
    int i = get_global_id(0);
    out[i] = share * a[i] + (1 - share) * b[i];
}
