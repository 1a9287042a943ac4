"""From what a chunk touches to what is copied and launched. No OpenCL, no data: only sizes."""
