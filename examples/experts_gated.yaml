# The first half of a mixture of experts: each of a token's S experts has a gate and an up matrix.
op: experts_gated
kind: contraction
inputs:
  x: {dtype: f32, layout: [T, K], compute: i8}
  gate: {format: q4_k, layout: [E, N, K]}
  up: {format: q4_k, layout: [E, N, K]}
  ids: {dtype: i32, layout: [T, S], indexes: E}
output:
  y: {dtype: f32, layout: [T, S, N]}
fusion: silu(gate) * up
