"""Weights as kernels read them: normal form, bit planes, tile order and folded offsets."""
