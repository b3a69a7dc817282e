# y[t, s] = w[ids[t, s]] x[t], or with x [T, S, K], w[ids[t, s]] x[t, s]. x is quantized to int8 in blocks.
op: experts_{format}_a8
kind: contraction
inputs:
  x: {dtype: [f32, f16, bf16], layout: [T, ..., K], compute: i8}
  w: {format: any, layout: [E, N, K]}
  ids: {dtype: i32, layout: [T, ...], indexes: E}
output:
  y: {dtype: x, layout: [T, ..., N]}
