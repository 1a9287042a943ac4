"""The engine and its selectors on described devices, in simulated time. No OpenCL."""
