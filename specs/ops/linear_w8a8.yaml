op: linear_w8a8
kind: matmul
inputs:
  x: {dtype: u8, layout: [M, K], grid: per_tensor}
  w: {dtype: i8, layout: [N, K], grid: {per: N, symmetric: true}}
  bias: {dtype: i32, layout: [N], grid: accumulator}
output:
  y: {dtype: u8, layout: [M, N], grid: per_tensor}
fusion: acc + bias
