"""The graph compiler: front ends, passes, and the lowering of a model to an execution plan."""
