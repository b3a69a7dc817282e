# W4A4: float activations are quantized to the weights' format.
op: linear_nvfp4_a4
kind: matmul
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, K], compute: nvfp4}
  w: {format: nvfp4, layout: [N, K]}
output:
  y: {dtype: x, layout: [M, N]}
