"""Passes: functions from a graph to a graph with the same meaning. `kgen.graph.pipeline` lists them in order."""
