op: quantize_e4m3
kind: elementwise
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, N]}
output:
  y: {dtype: e4m3, layout: [M, N], grid: per_tensor}
