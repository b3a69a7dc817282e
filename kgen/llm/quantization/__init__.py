"""Quantizes a whole model, layer by layer."""
