"""Writes other kernels that give the same results as the user's: specialised, jammed or fused. Text in, text out."""
