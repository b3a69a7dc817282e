format: iq3_s
weights: 256
layout:
  - d: f16
  - lo: u8[64]
  - hi: u1[64]
  - sign: u1[256]
  - sc: u4[8]
tables:
  grid: {gguf: IQ3_S, shape: [512, 4]}
value: d * (2 * sc + 1) * grid[lo + 256 * hi] * (1 - 2 * sign)
