// One explicit step of heat diffusion on a 3-D grid. Cells on the faces keep their values.
__kernel void diffuse(__global const float *u, __global float *next, float rate, int nx, int ny, int nz)
{
    int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    int plane = nx * ny, i = z * plane + y * nx + x;
    float value = u[i];
    if (x > 0 && x < nx - 1 && y > 0 && y < ny - 1 && z > 0 && z < nz - 1)
        value += rate * (u[i - 1] + u[i + 1] + u[i - nx] + u[i + nx] + u[i - plane] + u[i + plane] - 6 * value);
    next[i] = value;
}
