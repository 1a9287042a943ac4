"""Dependencies, ready-device queues, class heaps and history. No OpenCL, no I/O, no threads."""
