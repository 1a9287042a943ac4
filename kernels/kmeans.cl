// The assignment step of k-means: the nearest centre to each point.
__kernel void assign(__global const float *points, __global const float *centres, __global int *labels,
                     int n, int k, int dims)
{
    int point = get_global_id(0);
    if (point >= n)
        return;
    int nearest = 0;
    float least = INFINITY;
    for (int centre = 0; centre < k; centre++) {
        float distance = 0;
        for (int d = 0; d < dims; d++) {
            float gap = points[point * dims + d] - centres[centre * dims + d];
            distance += gap * gap;
        }
        if (distance < least) {
            least = distance;
            nearest = centre;
        }
    }
    labels[point] = nearest;
}
