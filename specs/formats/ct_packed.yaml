format: ct_packed   # compressed-tensors' pack-quantized integers
parameters: {group: 128, bits: 4, scale: f16}
weights: $group
storage: split
last_block: short
layout:
  # int32 [N, K * bits / 32]
  - weight_packed: u$bits[$group]
  # [N, K / group]
  - weight_scale: $scale
  # int32 [K / group, N * bits / 32], which is the transpose of the checkpoint's array
  - weight_zero_point: u$bits transposed packed along N default middle
group_index: weight_g_idx
value: weight_scale * (weight_packed - weight_zero_point)
