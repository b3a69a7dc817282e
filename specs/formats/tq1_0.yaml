format: tq1_0
weights: 256
layout:
  - first: trit[160] stripe 32
  - second: trit[80] stripe 16
  - third: trit[16] stripe 4
  - d: f16
value: d * (concat(first, second, third) - 1)
