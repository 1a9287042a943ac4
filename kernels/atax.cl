// y = transpose(a) * (a * x), in two steps.
__kernel void atax_rows(__global const float *a, __global const float *x, __global float *ax, int rows, int cols)
{
    int row = get_global_id(0);
    if (row >= rows)
        return;
    float sum = 0;
    for (int col = 0; col < cols; col++)
        sum += a[row * cols + col] * x[col];
    ax[row] = sum;
}

__kernel void atax_columns(__global const float *a, __global const float *ax, __global float *y, int rows, int cols)
{
    int col = get_global_id(0);
    if (col >= cols)
        return;
    float sum = 0;
    for (int row = 0; row < rows; row++)
        sum += a[row * cols + col] * ax[row];
    y[col] = sum;
}
