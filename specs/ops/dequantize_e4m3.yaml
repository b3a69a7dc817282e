op: dequantize_e4m3
kind: elementwise
inputs:
  x: {dtype: e4m3, layout: [M, N], grid: per_tensor}
output:
  y: {dtype: f32, layout: [M, N]}
