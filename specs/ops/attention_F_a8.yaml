# Attention on keys and values in any format, by queries that are quantized to int8 in blocks.
op: attention_{format}_a8
kind: attention
inputs:
  q: {dtype: [f32, f16, bf16], layout: [T, H, D], compute: i8}
  k: {format: any, layout: [S, Hkv, D]}
  v: {format: any, layout: [S, Hkv, Dv]}
output:
  y: {dtype: q, layout: [T, H, Dv]}
