# The first half of a gated MLP. Both weights read one x, which is quantized to int8 in blocks.
op: gated_{format}_a8
kind: matmul
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, K], compute: i8}
  gate: {format: any, layout: [N, K]}
  up: {format: any, layout: [N, K]}
output:
  y: {dtype: x, layout: [M, N]}
fusion: silu(gate) * up
