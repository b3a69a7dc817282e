op: embedding_i8
kind: map
inputs:
  table: {dtype: i8, layout: [V, D], grid: {per: V, symmetric: true}}
  ids: {dtype: i64, layout: [...], indexes: V}
output:
  y: {dtype: f32, layout: [..., D]}
