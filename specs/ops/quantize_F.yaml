# One quick pass with no search, as for writing a cache.
op: quantize_{format}
kind: map
inputs:
  x: {dtype: [f32, f16, bf16], layout: [..., K]}
output:
  y: {format: any, layout: [..., K]}
