format: iq2_xs
weights: 256
layout:
  - d: f16
  - q, signs: (u9, u7)[32]
  - sc: u4[16]
tables:
  grid: {gguf: IQ2_XS, shape: [512, 8]}
value: d * (sc + 0.5) * 0.25 * grid[q] * even_signs(signs)
