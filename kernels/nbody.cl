// The pull of all bodies on each one. A body is its position and, in w, its mass.
__kernel void accelerate(__global const float4 *bodies, __global float4 *pull, float softening, int n)
{
    int i = get_global_id(0);
    if (i >= n)
        return;
    float4 self = bodies[i];
    float x = 0, y = 0, z = 0;
    for (int j = 0; j < n; j++) {
        float4 other = bodies[j];
        float dx = other.x - self.x, dy = other.y - self.y, dz = other.z - self.z;
        float closeness = rsqrt(dx * dx + dy * dy + dz * dz + softening);
        float strength = other.w * closeness * closeness * closeness;
        x += strength * dx;
        y += strength * dy;
        z += strength * dz;
    }
    pull[i] = (float4)(x, y, z, 0);
}
