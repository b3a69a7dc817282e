"""TPC-C kernels for Gaudi2, with the glue and the host code that run them."""
