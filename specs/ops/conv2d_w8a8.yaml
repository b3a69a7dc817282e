# The weights' C is that of one group.
op: conv2d_w8a8
kind: convolution
inputs:
  x: {dtype: u8, layout: [B, H, W, C], grid: per_tensor}
  w: {dtype: i8, layout: [O, KH, KW, C], grid: {per: O, symmetric: true}}
  bias: {dtype: i32, layout: [O], grid: accumulator}
output:
  y: {dtype: u8, layout: [B, H, W, O], grid: per_tensor}
fusion: acc + bias
