// The layers of a small convolutional network. An image is channels x side x side.

// A 3 x 3 convolution over zero padding, then a bias and a ReLU. The weights are out x in x 3 x 3.
__kernel void convolve_relu(__global const float *image, __global const float *weights, __global const float *bias,
                            __global float *features, int side, int channels)
{
    int x = get_global_id(0), y = get_global_id(1), out = get_global_id(2);
    float sum = bias[out];
    for (int in = 0; in < channels; in++)
        for (int dy = -1; dy <= 1; dy++)
            for (int dx = -1; dx <= 1; dx++)
                if (y + dy >= 0 && y + dy < side && x + dx >= 0 && x + dx < side)
                    sum += weights[((out * channels + in) * 3 + dy + 1) * 3 + dx + 1]
                        * image[(in * side + y + dy) * side + x + dx];
    features[(out * side + y) * side + x] = fmax(sum, 0);
}

// The largest of each 2 x 2 block. `side` is the result's.
__kernel void max_pool(__global const float *image, __global float *pooled, int side)
{
    int x = get_global_id(0), y = get_global_id(1), channel = get_global_id(2);
    int top = (channel * 2 * side + 2 * y) * 2 * side + 2 * x, bottom = top + 2 * side;
    pooled[(channel * side + y) * side + x] = fmax(fmax(image[top], image[top + 1]), fmax(image[bottom], image[bottom + 1]));
}

__kernel void channel_means(__global const float *image, __global float *means, int pixels)
{
    int channel = get_global_id(0);
    float sum = 0;
    for (int pixel = 0; pixel < pixels; pixel++)
        sum += image[channel * pixels + pixel];
    means[channel] = sum / pixels;
}

__kernel void dense(__global const float *x, __global const float *weights, __global float *scores, int inputs)
{
    int out = get_global_id(0);
    float sum = 0;
    for (int in = 0; in < inputs; in++)
        sum += weights[out * inputs + in] * x[in];
    scores[out] = sum;
}
