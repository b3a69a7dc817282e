version: 1
op: layer
kind: matmul
inputs:
  x:
    dtype: u8
    layout: [M, K]
    grid: {per: tensor, symmetric: false, dynamic: false, rounding: half_even, zero_point: after_rounding}
  w:
    dtype: i8
    layout: [K, N]
    grid:
      per: N
      symmetric: true
      dynamic: false
      rounding: half_even
      zero_point: after_rounding
      range: [-127, 127]
  bias:
    dtype: i32
    layout: [N]
    grid: accumulator
  skip:
    dtype: f32
    layout: [M, N]
output:
  y:
    dtype: i8
    layout: [M, N]
    grid:
      per: tensor
      symmetric: false
      dynamic: false
      rounding: half_away
      zero_point: before_rounding
      range: [-8, 7]
fusion: clip(acc + bias, -100, 100) + skip
launch:
  cuda:
    tile_m: [64, 128]
    tile_n: [128, 256]
    stages: [3, 4]
