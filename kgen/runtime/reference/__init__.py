"""The target "reference": the NumPy definition of an op, behind the same calls as a kernel."""
