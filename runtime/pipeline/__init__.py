"""Cuts a chain of layers into stages on different devices, and streams frames through them."""
