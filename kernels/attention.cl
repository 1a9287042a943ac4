// Multi-head attention, after its projections. q, k, v and the result are tokens x (heads * width);
// the scores are heads x tokens x tokens. The third dimension of a launch is the head.
#define TILE 16

__kernel __attribute__((reqd_work_group_size(TILE, TILE, 1)))
void score(__global const float *q, __global const float *k, __global float *scores, int tokens, int heads, int width)
{
    __local float q_tile[TILE][TILE], k_tile[TILE][TILE + 1];
    int x = get_local_id(0), y = get_local_id(1), head = get_global_id(2);
    int first_key = get_group_id(0) * TILE, query = get_group_id(1) * TILE + y;
    float sum = 0;
    for (int base = 0; base < width; base += TILE) {
        int column = head * width + base + x;
        q_tile[y][x] = query < tokens && base + x < width ? q[query * heads * width + column] : 0;
        k_tile[y][x] = first_key + y < tokens && base + x < width ? k[(first_key + y) * heads * width + column] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = 0; i < TILE; i++)
            sum += q_tile[y][i] * k_tile[x][i];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (query < tokens && first_key + x < tokens)
        scores[(head * tokens + query) * tokens + first_key + x] = sum * rsqrt((float)width);
}

// One work-group for each row, in place.
#define LANES 64

__kernel __attribute__((reqd_work_group_size(LANES, 1, 1)))
void softmax(__global float *scores, int tokens)
{
    __local float largest[LANES], sums[LANES];
    __global float *row = scores + get_group_id(0) * tokens;
    int lane = get_local_id(0);
    float top = -INFINITY, sum = 0;
    for (int i = lane; i < tokens; i += LANES)
        top = fmax(top, row[i]);
    largest[lane] = top;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 0; other < LANES; other++)
        top = fmax(top, largest[other]);
    for (int i = lane; i < tokens; i += LANES)
        sum += exp(row[i] - top);
    sums[lane] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    sum = 0;
    for (int other = 0; other < LANES; other++)
        sum += sums[other];
    for (int i = lane; i < tokens; i += LANES)
        row[i] = exp(row[i] - top) / sum;
}

__kernel __attribute__((reqd_work_group_size(TILE, TILE, 1)))
void blend(__global const float *weights, __global const float *v, __global float *blended,
           int tokens, int heads, int width)
{
    __local float w_tile[TILE][TILE], v_tile[TILE][TILE];
    int x = get_local_id(0), y = get_local_id(1), head = get_global_id(2);
    int column = get_group_id(0) * TILE + x, query = get_group_id(1) * TILE + y;
    float sum = 0;
    for (int base = 0; base < tokens; base += TILE) {
        w_tile[y][x] = query < tokens && base + x < tokens ? weights[(head * tokens + query) * tokens + base + x] : 0;
        v_tile[y][x] = base + y < tokens && column < width ? v[((base + y) * heads + head) * width + column] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = 0; i < TILE; i++)
            sum += w_tile[y][i] * v_tile[i][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (query < tokens && column < width)
        blended[(query * heads + head) * width + column] = sum;
}
