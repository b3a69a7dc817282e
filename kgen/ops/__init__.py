"""YAML to Op, and back."""
