op: dequantize_i8
kind: elementwise
inputs:
  x: {dtype: i8, layout: [M, N], grid: per_tensor}
output:
  y: {dtype: f32, layout: [M, N]}
