// Maxwell's equations in two dimensions on Yee's grid, driven along the top row.

__kernel void update_ey(__global float *ey, __global const float *hz, __global const float *drive, int step, int n) {
    int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (y == 0) ey[i] = drive[step];
    else ey[i] -= 0.5f * (hz[i] - hz[i - n]);
}

__kernel void update_ex(__global float *ex, __global const float *hz, int n) {
    int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x > 0) ex[i] -= 0.5f * (hz[i] - hz[i - 1]);
}

__kernel void update_hz(__global float *hz, __global const float *ex, __global const float *ey, int n) {
    int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x < n - 1 && y < n - 1) hz[i] -= 0.7f * (ex[i + 1] - ex[i] + ey[i + n] - ey[i]);
}
