op: broadcast_mul_u8
kind: map
inputs:
  a: {dtype: u8, layout: [...], grid: per_tensor}
  b: {dtype: u8, layout: [...], grid: per_tensor}
output:
  y: {dtype: u8, layout: [...], grid: per_tensor}
fusion: a * b
