# The second half of a mixture of experts. y lacks S, so each token's results are summed, with the router's weights.
op: experts_down
kind: contraction
inputs:
  x: {dtype: f32, layout: [T, S, K], compute: i8}
  w: {format: q4_k, layout: [E, N, K]}
  ids: {dtype: i32, layout: [T, S], indexes: E}
  weights: {dtype: f32, layout: [T, S]}
output:
  y: {dtype: f32, layout: [T, N]}
fusion: acc * weights
