format: awq   # the GEMM layout
parameters: {group: 128, scale: f16}
weights: $group
storage: split
layout:
  - qweight: u4[$group] transposed packed along N order 0 2 4 6 1 3 5 7   # int32 [K, N / 8]
  - qzeros: u4 transposed packed along N order 0 2 4 6 1 3 5 7            # int32 [K / group, N / 8]
  - scales: $scale transposed                                             # [K / group, N]
value: scales * (qweight - qzeros)
