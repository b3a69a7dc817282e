format: gptq   # as GPTQModel writes it
parameters:
  group: 128
  bits: 4
  scale: f16
  zero_shift: 1    # checkpoints store each zero point less 1; those marked gptq_v2 or gptq_p need 0 here
  borrow: 1        # that 1 is subtracted from whole words, so a zero point of 0 borrows from the next column
  planes_from: 5   # 5 to 7 bits are bit planes, with no zero_shift. For gptq_p, 3 bits are too, so set 3
weights: $group
storage: split
last_block: short
layout:
  # int32 [K * bits / 32, N]
  - qweight: u$bits[$group] transposed planes from $planes_from
  # int32 [K / group, N * bits / 32]
  - qzeros: u$bits transposed packed along N planes from $planes_from less $zero_shift borrow $borrow
  # [K / group, N]
  - scales: $scale transposed
group_index: g_idx
value: scales * (qweight - qzeros)
