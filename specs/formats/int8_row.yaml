format: int8_row   # one scale for each output channel
parameters: {scale: f32}
weights: 32
storage: split
last_block: short
layout:
  - weight: i8[32]                 # int8 [N, K]
  - weight_scale: $scale per row   # [N] or [N, 1]
value: weight_scale * weight
