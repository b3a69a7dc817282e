# Attention on keys and values in any format.
op: attention_{format}
kind: attention
inputs:
  q: {dtype: [f32, f16, bf16], layout: [T, H, D]}
  k: {format: any, layout: [S, Hkv, D]}
  v: {format: any, layout: [S, Hkv, Dv]}
output:
  y: {dtype: q, layout: [T, H, Dv]}
