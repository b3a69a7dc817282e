format: ct_nvfp4   # NVFP4 as compressed-tensors stores it
weights: 32
storage: split
last_block: short
layout:
  - weight_packed: e2m1[32]               # uint8 [N, K / 2]
  - weight_scale: e4m3[2]                 # [N, K / 16]
  - weight_global_scale: f32 per tensor
value: weight_scale * weight_packed / weight_global_scale
