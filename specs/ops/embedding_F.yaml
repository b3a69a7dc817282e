op: embedding_{format}
kind: map
inputs:
  w: {format: any, layout: [V, D]}
  ids: {dtype: i64, layout: [...], indexes: V}
output:
  y: {dtype: f32, layout: [..., D]}
