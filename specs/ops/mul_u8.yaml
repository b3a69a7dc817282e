op: mul_u8
kind: elementwise
inputs:
  x: {dtype: u8, layout: [M, N], grid: per_tensor}
  other: {dtype: u8, layout: [M, N], grid: per_tensor}
output:
  y: {dtype: u8, layout: [M, N], grid: per_tensor}
fusion: x * other
