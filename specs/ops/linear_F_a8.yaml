# Weights in any format, by float activations that are quantized to int8 in blocks.
op: linear_{format}_a8
kind: matmul
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, K], compute: i8}
  w: {format: any, layout: [N, K]}
output:
  y: {dtype: x, layout: [M, N]}
