format: fp8_row   # one scale for each output channel
parameters: {scale: f32}
weights: 32
storage: split
last_block: short
layout:
  - weight: e4m3[32]               # [N, K]
  - weight_scale: $scale per row   # [N] or [N, 1]
value: weight_scale * weight
