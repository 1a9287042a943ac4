// D2Q9 lattice Boltzmann on a periodic n x n grid with solid cells. Each direction has a plane of its own.

__constant int CX[9] = {0, 1, 0, -1, 0, 1, -1, -1, 1};
__constant int CY[9] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
__constant int OPPOSITE[9] = {0, 3, 4, 1, 2, 7, 8, 5, 6};
__constant float WEIGHT[9] = {4.f / 9, 1.f / 9, 1.f / 9, 1.f / 9, 1.f / 9, 1.f / 36, 1.f / 36, 1.f / 36, 1.f / 36};

__kernel void moments(__global const float *f, __global float *density, __global float *ux, __global float *uy, int n) {
    int cell = get_global_id(1) * n + get_global_id(0);
    float mass = 0, px = 0, py = 0;
    for (int q = 0; q < 9; q++) {
        float part = f[q * n * n + cell];
        mass += part;
        px += CX[q] * part;
        py += CY[q] * part;
    }
    density[cell] = mass;
    ux[cell] = px / mass;
    uy[cell] = py / mass;
}

__kernel void collide(__global const float *f, __global float *g, __global const float *density,
                      __global const float *ux, __global const float *uy, float omega, int n) {
    int cell = get_global_id(1) * n + get_global_id(0);
    float speed2 = ux[cell] * ux[cell] + uy[cell] * uy[cell];
    for (int q = 0; q < 9; q++) {
        float along = CX[q] * ux[cell] + CY[q] * uy[cell];
        float settled = WEIGHT[q] * density[cell] * (1 + 3 * along + 4.5f * along * along - 1.5f * speed2);
        g[q * n * n + cell] = f[q * n * n + cell] + omega * (settled - f[q * n * n + cell]);
    }
}

__kernel void bounce(__global const float *f, __global float *g, __global const uchar *solid, int n) {
    int cell = get_global_id(1) * n + get_global_id(0);
    if (solid[cell])
        for (int q = 0; q < 9; q++) g[q * n * n + cell] = f[OPPOSITE[q] * n * n + cell];
}

__kernel void stream(__global const float *g, __global float *f, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    for (int q = 0; q < 9; q++) {
        int from_x = (x - CX[q] + n) % n, from_y = (y - CY[q] + n) % n;
        f[q * n * n + y * n + x] = g[q * n * n + from_y * n + from_x];
    }
}
