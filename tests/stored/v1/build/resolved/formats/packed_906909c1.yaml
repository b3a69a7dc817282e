version: 1
format: packed
weights: 32
layout:
  - scale: f16
  - q: u4[32]
value: scale * (q - 8)
