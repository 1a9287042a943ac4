// Edge detection: grey, a Gaussian blur, Sobel's gradients, their length, and a threshold.

__constant float BELL[5] = {0.0625f, 0.25f, 0.375f, 0.25f, 0.0625f};

float pixel(__global const float *image, int x, int y, int width, int height) {
    return image[clamp(y, 0, height - 1) * width + clamp(x, 0, width - 1)];
}

__kernel void grey(__global const uchar4 *frame, __global float *out, int width) {
    int i = get_global_id(1) * width + get_global_id(0);
    uchar4 colour = frame[i];
    out[i] = (0.299f * colour.x + 0.587f * colour.y + 0.114f * colour.z) / 255;
}

__kernel void blur(__global const float *in, __global float *out, int width, int height) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int dy = -2; dy <= 2; dy++)
        for (int dx = -2; dx <= 2; dx++) sum += BELL[dy + 2] * BELL[dx + 2] * pixel(in, x + dx, y + dy, width, height);
    out[y * width + x] = sum;
}

__kernel void sobel(__global const float *in, __global float *across, __global float *down, int width, int height) {
    int x = get_global_id(0), y = get_global_id(1);
    float gx = 0, gy = 0;
    for (int k = -1; k <= 1; k++) {
        float weight = k == 0 ? 2 : 1;
        gx += weight * (pixel(in, x + 1, y + k, width, height) - pixel(in, x - 1, y + k, width, height));
        gy += weight * (pixel(in, x + k, y + 1, width, height) - pixel(in, x + k, y - 1, width, height));
    }
    across[y * width + x] = gx;
    down[y * width + x] = gy;
}

__kernel void strength(__global const float *across, __global const float *down, __global float *out, int width) {
    int i = get_global_id(1) * width + get_global_id(0);
    out[i] = sqrt(across[i] * across[i] + down[i] * down[i]);
}

__kernel void threshold(__global const float *in, __global uchar *out, float level, int width) {
    int i = get_global_id(1) * width + get_global_id(0);
    out[i] = in[i] > level ? 255 : 0;
}
