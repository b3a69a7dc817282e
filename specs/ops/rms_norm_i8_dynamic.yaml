# Gives y and y_scale, which linear_w8a8_dynamic takes.
op: rms_norm_i8_dynamic
kind: reduce
inputs:
  x: {dtype: [f32, f16, bf16], layout: [..., N]}
  weight: {dtype: f32, layout: [N]}
  epsilon: {dtype: f32, layout: []}
output:
  y: {dtype: i8, layout: [..., N], grid: {per: ..., dynamic: true, narrow: true}}
over: N
fusion: rms_norm(x, epsilon) * weight
