"""The cost model: guesses from the source, corrected by timings that are kept on disk. No OpenCL."""
