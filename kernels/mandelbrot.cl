// How many steps each point takes to leave the circle of radius 2, up to a limit.
__kernel void mandelbrot(__global int *steps, float2 corner, float2 extent, int limit)
{
    int x = get_global_id(0), y = get_global_id(1);
    int width = get_global_size(0), height = get_global_size(1);
    float c_re = corner.x + extent.x * x / width, c_im = corner.y + extent.y * y / height;
    float re = 0, im = 0;
    int step = 0;
    for (; step < limit && re * re + im * im <= 4; step++) {
        float next_re = re * re - im * im + c_re;
        im = 2 * re * im + c_im;
        re = next_re;
    }
    steps[y * width + x] = step;
}
