# Rotates each row, whose length is a power of two. It is its own inverse.
op: hadamard
kind: reduce
inputs:
  x: {dtype: [f32, f16, bf16], layout: [..., D]}
output:
  y: {dtype: x, layout: [..., D]}
over: D
fusion: hadamard(x)
