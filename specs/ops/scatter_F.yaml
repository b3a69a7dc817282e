# Writes rows of a cache, in place, as quantize_F makes them.
op: scatter_{format}
kind: map
inputs:
  x: {dtype: [f32, f16, bf16], layout: [T, ..., D]}
  ids: {dtype: i64, layout: [T], indexes: S}
output:
  y: {format: any, layout: [S, ..., D]}
