"""What kgen's C kernels are raced against, and the ceilings of the machine."""
