format: iq2_xxs
weights: 256
layout:
  - d: f16
  - q, signs, sc: (u8[4], u7[4], u4)[8]
tables:
  grid: {gguf: IQ2_XXS, shape: [256, 8]}
value: d * (sc + 0.5) * 0.25 * grid[q] * even_signs(signs)
