version: 1
op: gate_packed
kind: matmul
inputs:
  x:
    dtype: [f32, f16]
    layout: [M, K]
    compute: {dtype: i8, block: 32}
  w:
    format: ../formats/packed_906909c1.yaml
    layout: [N, K]
output:
  y:
    dtype: x
    layout: [M, N]
fusion: relu(acc)
