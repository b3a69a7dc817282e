# Gives y and y_scale, which has one scale for each row.
op: quantize_i8_dynamic
kind: elementwise
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, N]}
output:
  y: {dtype: i8, layout: [M, N], grid: {per: M, dynamic: true, narrow: true}}
