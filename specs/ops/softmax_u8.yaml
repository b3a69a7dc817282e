op: softmax_u8
kind: reduce
inputs:
  x: {dtype: u8, layout: [..., N], grid: per_tensor}
output:
  y: {dtype: u8, layout: [..., N], grid: per_tensor}
over: N
fusion: softmax(x)
