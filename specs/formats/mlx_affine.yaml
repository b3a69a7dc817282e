format: mlx_affine
parameters: {group: 64, bits: 4, scale: f16}
weights: $group
storage: split
layout:
  - weight: u$bits[$group]   # uint32 [N, K * bits / 32]
  - scales: $scale           # [N, K / group]
  - biases: $scale           # [N, K / group]
value: scales * weight + biases
