// The layers of a dense network. Each row is one sample.

__kernel void multiply(__global const float *in, __global const float *weights, __global float *out, int inputs, int outputs) {
    int unit = get_global_id(0), row = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < inputs; k++) sum += in[row * inputs + k] * weights[k * outputs + unit];
    out[row * outputs + unit] = sum;
}

__kernel void add_bias(__global float *out, __global const float *bias, int outputs) {
    int unit = get_global_id(0), row = get_global_id(1);
    out[row * outputs + unit] += bias[unit];
}

__kernel void rectify(__global float *out, int outputs) {
    int i = get_global_id(1) * outputs + get_global_id(0);
    out[i] = fmax(out[i], 0);
}
