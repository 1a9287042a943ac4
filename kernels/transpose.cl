// Through a tile in local memory, so that both the reads and the writes run along rows.
#ifndef TILE
#define TILE 16
#endif

__kernel __attribute__((reqd_work_group_size(TILE, TILE, 1)))
void transpose(__global const float *a, __global float *flipped, int rows, int cols)
{
    __local float tile[TILE][TILE + 1];
    int x = get_local_id(0), y = get_local_id(1);
    int left = get_group_id(0) * TILE, top = get_group_id(1) * TILE;
    if (top + y < rows && left + x < cols)
        tile[y][x] = a[(top + y) * cols + left + x];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (left + y < cols && top + x < rows)
        flipped[(left + y) * rows + top + x] = tile[x][y];
}
