# Turns the columns (i, i + R) of each head. Those from 2 R on stay as they are.
op: rope
kind: reduce
inputs:
  x: {dtype: [f32, f16, bf16], layout: [..., H, D]}
  cos: {dtype: f32, layout: [..., R]}
  sin: {dtype: f32, layout: [..., R]}
output:
  y: {dtype: x, layout: [..., H, D]}
over: D
fusion: rope(x, cos, sin)
