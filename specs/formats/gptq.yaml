format: gptq
parameters:
  group: 128
  bits: 4
  scale: f16
  zero_shift: 1   # checkpoints store each zero point less 1; those marked gptq_v2 need 0 here
weights: $group
storage: split
layout:
  - qweight: u$bits[$group] transposed          # int32 [K * bits / 32, N]
  - qzeros: u$bits transposed packed along N    # int32 [K / group, N * bits / 32]
  - scales: $scale transposed                   # [K / group, N]
group_index: g_idx
value: scales * (qweight - wrap(qzeros + $zero_shift, $bits))
