"""CUDA sources: a skeleton, a decoder and an epilogue, with no header."""
