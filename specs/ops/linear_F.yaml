# Weights in any format, by float activations that are used as they are.
op: linear_{format}
kind: matmul
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, K]}
  w: {format: any, layout: [N, K]}
output:
  y: {dtype: x, layout: [M, N]}
