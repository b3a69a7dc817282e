format: iq3_xxs
weights: 256
layout:
  - d: f16
  - q: u8[64]
  - signs, sc: (u7[4], u4)[8]
tables:
  grid: {gguf: IQ3_XXS, shape: [256, 4]}
value: d * (sc + 0.5) * 0.5 * grid[q] * even_signs(signs)
