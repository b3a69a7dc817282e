format: iq2_s
weights: 256
layout:
  - d: f16
  - lo: u8[32]
  - sign: u1[256]
  - hi: u2[32]
  - sc: u4[16]
tables:
  grid: {gguf: IQ2_S, shape: [1024, 8]}
value: d * (sc + 0.5) * 0.25 * grid[lo + 256 * hi] * (1 - 2 * sign)
