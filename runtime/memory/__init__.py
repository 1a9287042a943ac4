"""Users' arrays: who may touch them when, in the whole process. No OpenCL."""
