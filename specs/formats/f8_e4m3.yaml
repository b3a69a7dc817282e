format: f8_e4m3   # ggml's: a byte for each weight. A GGUF file keeps the scale in a tensor of its own
weights: 32
last_block: short
layout:
  - q: e4m3[32]
value: q
