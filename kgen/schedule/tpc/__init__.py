"""What an op becomes on Gaudi2: its kernels, what each may touch, and the graphs that join them."""
