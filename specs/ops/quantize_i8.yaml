op: quantize_i8
kind: elementwise
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, N]}
output:
  y: {dtype: i8, layout: [M, N], grid: per_tensor}
