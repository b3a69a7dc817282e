"""Decodes PTX text into instructions for the interpreter."""
