format: nvfp4_modelopt   # NVFP4 as NVIDIA's Model Optimizer exports it
weights: 32
storage: split
last_block: short
layout:
  - weight: e2m1[32]                 # uint8 [N, K / 2]
  - weight_scale: e4m3[2]            # [N, K / 16]
  - weight_scale_2: f32 per tensor
value: weight_scale_2 * weight_scale * weight
