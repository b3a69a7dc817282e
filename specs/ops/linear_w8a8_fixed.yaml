# In integers only: y_multiplier and y_shift take the place of all three scales.
op: linear_w8a8_fixed
kind: contraction
inputs:
  x: {dtype: i8, layout: [..., K], grid: per_tensor}
  w: {dtype: i8, layout: [N, K]}
  bias: {dtype: i32, layout: [N], grid: accumulator}
output:
  y: {dtype: i8, layout: [..., N], grid: {rounding: fixed_double}}
fusion: acc + bias
