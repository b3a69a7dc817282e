format: iq1_m
weights: 256
layout:
  - lo: u8[32]
  - hi, down: (u3, u1)[32]
  - sc, d_bits: (u3[4], u4)[4]
tables:
  grid: {gguf: IQ1_S, shape: [2048, 8]}
let:
  d: f16(d_bits)
  delta: 0.125 - 0.25 * down
value: d * (2 * sc + 1) * (grid[lo + 256 * hi] + delta)
