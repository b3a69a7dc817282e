"""The families of C kernels: for each, its packing, its candidates and its jobs."""
