// The sample covariance of the columns of `data` (samples x features).
__kernel void column_means(__global const float *data, __global float *means, int samples, int features)
{
    int feature = get_global_id(0);
    if (feature >= features)
        return;
    float sum = 0;
    for (int sample = 0; sample < samples; sample++)
        sum += data[sample * features + feature];
    means[feature] = sum / samples;
}

// Only the upper triangle is computed; each result is also written to its mirror cell.
__kernel void covariance(__global const float *data, __global const float *means, __global float *matrix,
                         int samples, int features)
{
    int b = get_global_id(0), a = get_global_id(1);
    if (b >= features || a > b)
        return;
    float sum = 0;
    for (int sample = 0; sample < samples; sample++)
        sum += (data[sample * features + a] - means[a]) * (data[sample * features + b] - means[b]);
    matrix[a * features + b] = matrix[b * features + a] = sum / (samples - 1);
}
