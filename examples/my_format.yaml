# Five bits a weight, centred on zero, with one scale for each 64.
format: my_format
weights: 64
layout:
  - scale: f16
  - q: u5[64]
value: scale * (q - 16)
