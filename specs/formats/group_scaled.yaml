format: group_scaled   # codes of any type under a scale for each group: block FP8, and the MX formats of checkpoints
parameters: {code: e4m3, group: 128, scale: f32}
weights: $group
storage: split
last_block: short
layout:
  - weight: $code[$group]   # [N, K], or packed low bits first
  - weight_scale: $scale    # [N, K / group]
value: weight_scale * weight
