version: 1
op: layer
kind: matmul
inputs:
  x: {dtype: uint8, layout: [tokens, features], grid: per_tensor}
  w: {dtype: i8, layout: [features, channels], grid: {per: channels, symmetric: true, narrow: true}}
  bias: {dtype: i32, layout: [channels], grid: accumulator}
  skip: {dtype: f32, layout: [tokens, channels]}
output:
  y: {dtype: i8, layout: [tokens, channels], grid: {bits: 4, rounding: half_away, zero_point: before_rounding}}
fusion: clip(acc + bias, -100, 100) + skip
launch:
  cuda: {tile_m: [64, 128], tile_n: [128, 256], stages: [3, 4]}
