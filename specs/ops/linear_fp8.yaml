op: linear_fp8
kind: matmul
inputs:
  x: {dtype: e4m3, layout: [M, K], grid: per_tensor}
  w: {dtype: e4m3, layout: [N, K], grid: per_tensor}
output:
  y: {dtype: bf16, layout: [M, N]}
fusion: acc
