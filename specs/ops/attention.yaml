# Attention on keys and values of floats.
op: attention
kind: attention
inputs:
  q: {dtype: [f32, f16, bf16], layout: [T, H, D]}
  k: {dtype: [f16, f32, bf16], layout: [S, Hkv, D]}
  v: {dtype: [f16, f32, bf16], layout: [S, Hkv, Dv]}
output:
  y: {dtype: q, layout: [T, H, Dv]}
