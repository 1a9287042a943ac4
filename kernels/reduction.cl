// One sum for each work-group. The local size must be a power of two.
__kernel void block_sum(__global const float *x, __global float *sums, __local float *scratch, int n)
{
    int i = get_global_id(0), lane = get_local_id(0);
    scratch[lane] = i < n ? x[i] : 0;
    for (int active = get_local_size(0) / 2; active > 0; active /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane < active)
            scratch[lane] += scratch[lane + active];
    }
    if (lane == 0)
        sums[get_group_id(0)] = scratch[0];
}
