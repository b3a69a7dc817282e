# The first half of a feed-forward block, on weights in a format of your own.
op: ffn_up
kind: matmul
inputs:
  x: {dtype: f32, layout: [M, K], compute: i8}
  w: {format: my_format.yaml, layout: [N, K]}
  bias: {dtype: f32, layout: [N]}
output:
  y: {dtype: f32, layout: [M, N]}
fusion: silu(acc + bias)
