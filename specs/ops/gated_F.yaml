# The first half of a gated MLP. Both weights read one x, which is used as they are.
op: gated_{format}
kind: matmul
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, K]}
  gate: {format: any, layout: [N, K]}
  up: {format: any, layout: [N, K]}
output:
  y: {dtype: x, layout: [M, N]}
fusion: silu(gate) * up
