op: quantize_u8
kind: elementwise
inputs:
  x: {dtype: [f32, f16, bf16], layout: [M, N]}
output:
  y: {dtype: u8, layout: [M, N], grid: per_tensor}
