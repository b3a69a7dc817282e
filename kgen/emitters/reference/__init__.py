"""The target "reference" has no kernels, so this holds only its entry in the registry."""
