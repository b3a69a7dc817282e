"""The target "c": generated kernels, run by a pool of threads."""
