"""Compilers, the build cache and the manifest."""
