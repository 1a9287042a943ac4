// Adds the counts of the values' low bytes to 256 bins. Each work-group counts its own stretch
// in local memory first, so that few updates reach the shared bins.
#define BINS 256

__kernel void histogram(__global const uint *values, __global uint *bins, int per_item, int n)
{
    __local uint counts[BINS];
    int lane = get_local_id(0), lanes = get_local_size(0);
    for (int bin = lane; bin < BINS; bin += lanes)
        counts[bin] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int turn = 0; turn < per_item; turn++) {
        int i = (get_group_id(0) * per_item + turn) * lanes + lane;
        if (i < n)
            atomic_inc(&counts[values[i] % BINS]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int bin = lane; bin < BINS; bin += lanes)
        atomic_add(&bins[bin], counts[bin]);
}
