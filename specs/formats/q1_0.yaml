format: q1_0
weights: 128
layout:
  - d: f16
  - q: u1[128]
value: d * (2 * q - 1)
