"""Kernel source -> what a range of work-groups reads and writes.

`cached.analyse` runs once for a kernel. `footprint.Footprint` evaluates its summary for one launch, with no parser.
"""
