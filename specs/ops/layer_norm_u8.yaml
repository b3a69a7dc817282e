op: layer_norm_u8
kind: reduce
inputs:
  x: {dtype: u8, layout: [..., N], grid: per_tensor}
  weight: {dtype: f32, layout: [N]}
  bias: {dtype: f32, layout: [N]}
  epsilon: {dtype: f32, layout: []}
output:
  y: {dtype: u8, layout: [..., N], grid: per_tensor}
over: N
fusion: layer_norm(x, epsilon) * weight + bias
