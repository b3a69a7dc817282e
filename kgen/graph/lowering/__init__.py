"""From an optimized graph to op records: `partition` makes the layers, and `placement` lays their tensors out."""
