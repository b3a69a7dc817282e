"""Weights as the CUDA kernels read them."""
