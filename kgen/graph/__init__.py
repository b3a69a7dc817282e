"""The graph compiler: front ends, passes, and the lowering of a model to a table of op calls."""
