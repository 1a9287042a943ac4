// y = a * x for a sparse matrix in compressed rows (CSR).
__kernel void spmv(__global const int *row_start, __global const int *columns, __global const float *values,
                   __global const float *x, __global float *y, int rows)
{
    int row = get_global_id(0);
    if (row >= rows)
        return;
    float sum = 0;
    for (int entry = row_start[row]; entry < row_start[row + 1]; entry++)
        sum += values[entry] * x[columns[entry]];
    y[row] = sum;
}
