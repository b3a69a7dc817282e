format: q2_0
weights: 64
layout:
  - d: f16
  - q: u2[64]
value: d * (q - 1)
