# An int8 layer with its activation and its skip connection, rounded once.
op: residual_gelu
kind: matmul
inputs:
  x: {dtype: int8, layout: [tokens, features], grid: per_tensor}
  w: {dtype: int8, layout: [features, channels], grid: {per: channels, symmetric: true}}
  bias: {dtype: int32, layout: [channels], grid: accumulator}
  skip: {dtype: int8, layout: [tokens, channels], grid: per_tensor}
output:
  y: {dtype: int8, layout: [tokens, channels], grid: per_tensor}
fusion: gelu(acc + bias) + skip
