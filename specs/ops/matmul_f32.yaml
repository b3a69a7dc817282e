# Two activations, with batches that broadcast.
op: matmul_f32
kind: contraction
inputs:
  x: {dtype: f32, layout: [..., M, K]}
  w: {dtype: f32, layout: [..., K, N]}
output:
  y: {dtype: f32, layout: [..., M, N]}
