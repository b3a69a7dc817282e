"""Weights as the C kernels read them."""
