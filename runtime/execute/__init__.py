"""Runs checked launches: plans, the executor, its log, recovery and shutdown. No OpenCL of its own."""
