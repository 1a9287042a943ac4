"""Checks a call against its kernel: the signature, sizes, types and bounds."""
