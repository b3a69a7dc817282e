# W4A4: float activations are quantized to the weights' format.
op: linear_mxfp4_a4
kind: matmul
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, K], compute: mxfp4}
  w: {format: mxfp4, layout: [N, K]}
output:
  y: {dtype: x, layout: [M, N]}
