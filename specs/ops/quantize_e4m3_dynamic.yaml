# Gives y and y_scale, which has one scale for each row.
op: quantize_e4m3_dynamic
kind: elementwise
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, N]}
output:
  y: {dtype: e4m3, layout: [M, N], grid: {per: M, dynamic: true}}
