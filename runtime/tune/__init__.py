"""Finds each device's best local size, coarsening and defines, keeps them, and hands them to later launches."""
