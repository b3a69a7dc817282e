# The weights' C is that of one group.
op: conv2d_w8a8_nchw
kind: convolution
inputs:
  x: {dtype: u8, layout: [B, C, H, W], grid: per_tensor}
  w: {dtype: i8, layout: [O, C, KH, KW], grid: {per: O, symmetric: true}}
  bias: {dtype: i32, layout: [O], grid: accumulator}
output:
  y: {dtype: u8, layout: [B, O, H, W], grid: per_tensor}
fusion: acc + bias
