# Its output is the next layer's x as it is.
op: conv2d_fp8
kind: convolution
inputs:
  x: {dtype: e4m3, layout: [B, H, W, C], grid: per_tensor}
  w: {dtype: e4m3, layout: [O, KH, KW, C], grid: {per: O}}
  bias: {dtype: f32, layout: [O]}
output:
  y: {dtype: e4m3, layout: [B, H, W, O], grid: per_tensor}
fusion: acc + bias
