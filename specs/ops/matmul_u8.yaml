# Two activations, with batches that broadcast.
op: matmul_u8
kind: contraction
inputs:
  x: {dtype: u8, layout: [..., M, K], grid: per_tensor}
  w: {dtype: u8, layout: [..., K, N], grid: per_tensor}
output:
  y: {dtype: u8, layout: [..., M, N], grid: per_tensor}
