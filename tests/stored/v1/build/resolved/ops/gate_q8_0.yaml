version: 1
op: gate_q8_0
kind: matmul
inputs:
  x:
    dtype: [f32, f16]
    layout: [M, K]
    compute: {dtype: i8, block: 32}
  w:
    format: q8_0
    layout: [N, K]
output:
  y:
    dtype: x
    layout: [M, N]
fusion: relu(acc)
