op: max_pool2d_u8
kind: pool
inputs:
  x: {dtype: u8, layout: [B, H, W, C], grid: per_tensor}
output:
  y: {dtype: u8, layout: [B, H, W, C], grid: per_tensor}
over: [H, W]
fusion: amax(x)
