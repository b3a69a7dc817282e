# x and x_scale are what quantize_i8_dynamic gives.
op: linear_w8a8_dynamic
kind: matmul
inputs:
  x: {dtype: i8, layout: [M, K], grid: {per: M, symmetric: true}}
  w: {dtype: i8, layout: [N, K], grid: {per: N, symmetric: true}}
  bias: {dtype: bf16, layout: [N]}
output:
  y: {dtype: bf16, layout: [M, N]}
fusion: acc + bias
