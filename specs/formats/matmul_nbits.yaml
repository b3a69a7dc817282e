format: matmul_nbits   # the inputs of ONNX Runtime's MatMulNBits
parameters: {group: 32, bits: 4, scale: f32}
weights: $group
storage: split
layout:
  - B: u$bits[$group]                    # uint8 [N, K / group, group * bits / 8]
  - scales: $scale                       # [N, K / group], or flat
  - zero_points: u$bits default middle   # uint8, each row padded to whole bytes
group_index: g_idx
value: scales * (B - zero_points)
