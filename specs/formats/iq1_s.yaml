format: iq1_s
weights: 256
layout:
  - d: f16
  - lo: u8[32]
  - hi, sc, down: (u3[4], u3, u1)[8]
tables:
  grid: {gguf: IQ1_S, shape: [2048, 8]}
let:
  delta: 0.125 - 0.25 * down
value: d * (2 * sc + 1) * (grid[lo + 256 * hi] + delta)
