# A norm, and the queries, keys and values of an attention layer, in one pass over x. V keeps more bits.
op: qkv
kind: contraction
inputs:
  x: {dtype: f32, layout: [M, K], compute: i8, prologue: "rms_norm(x, 1e-6) * norm"}
  norm: {dtype: f32, layout: [K]}
  wq: {format: q4_k, layout: [Q, K]}
  wk: {format: q4_k, layout: [KV, K]}
  wv: {format: q6_k, layout: [KV, K]}
output:
  q: {dtype: f32, layout: [M, Q]}
  k: {dtype: f32, layout: [M, KV]}
  v: {dtype: f32, layout: [M, KV]}
fusion: {q: wq, k: wk, v: wv}
