"""Ops, their problems and plans, and the scalar program of an epilogue."""
