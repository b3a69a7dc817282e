# W4A4 experts: y[t, s] = w[ids[t, s]] x[t], or x[t, s]. Float activations are quantized to the weights' format.
op: experts_nvfp4_a4
kind: contraction
inputs:
  x: {dtype: [f32, f16, bf16], layout: [T, ..., K], compute: nvfp4}
  w: {format: nvfp4, layout: [E, N, K]}
  ids: {dtype: i32, layout: [T, ...], indexes: E}
output:
  y: {dtype: x, layout: [T, ..., N]}
