"""What every format and op means, in NumPy: the oracle for all kernels."""
