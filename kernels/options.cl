// Black-Scholes prices of European calls.
float normal_cdf(float x)
{
    return 0.5f * erfc(-x * M_SQRT1_2_F);
}

__kernel void price_calls(__global const float *spot, __global const float *strike, __global float *price,
                          float years, float rate, float volatility, int n)
{
    int i = get_global_id(0);
    if (i >= n)
        return;
    float spread = volatility * sqrt(years);
    float d = (log(spot[i] / strike[i]) + rate * years) / spread + 0.5f * spread;
    price[i] = spot[i] * normal_cdf(d) - strike[i] * exp(-rate * years) * normal_cdf(d - spread);
}
