# y[ids[t]] += x[t], in place and in the order of t.
op: scatter_add
kind: map
inputs:
  x: {dtype: [f32, f16, bf16], layout: [T, ...]}
  ids: {dtype: i64, layout: [T], indexes: S}
output:
  y: {dtype: x, layout: [S, ...]}
fusion: y + x
