op: linear_fp8_rowwise
kind: matmul
inputs:
  x: {dtype: e4m3, layout: [M, K], grid: {per: M}}
  w: {dtype: e4m3, layout: [N, K], grid: {per: N}}
output:
  y: {dtype: bf16, layout: [M, N]}
fusion: acc
