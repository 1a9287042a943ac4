// A 5 x 5 filter over an image. Pixels beyond the edge repeat the nearest one.
#define RADIUS 2

__kernel void convolve(__global const float *image, __constant float *weights, __global float *filtered,
                       int width, int height)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= width || y >= height)
        return;
    float sum = 0;
    for (int dy = -RADIUS; dy <= RADIUS; dy++)
        for (int dx = -RADIUS; dx <= RADIUS; dx++) {
            int pixel = clamp(y + dy, 0, height - 1) * width + clamp(x + dx, 0, width - 1);
            sum += weights[(dy + RADIUS) * (2 * RADIUS + 1) + dx + RADIUS] * image[pixel];
        }
    filtered[y * width + x] = sum;
}
