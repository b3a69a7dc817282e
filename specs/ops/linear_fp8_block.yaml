# FP8 with a scale for each 128 columns of a row of x, and for each 128 x 128 weights. Blocks at the edges may be short.
op: linear_fp8_block
kind: matmul
inputs:
  x: {dtype: e4m3, layout: [M, K], grid: {per: [M, K], block: [1, 128]}}
  w: {dtype: e4m3, layout: [N, K], grid: {per: [N, K], block: [128, 128]}}
output:
  y: {dtype: bf16, layout: [M, N]}
fusion: acc
