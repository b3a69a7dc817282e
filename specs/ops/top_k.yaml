# The attribute k is the size of K.
op: top_k
kind: reduce
inputs:
  x: {dtype: [f32, f16, bf16], layout: [..., N]}
output:
  values: {dtype: x, layout: [..., K]}
  ids: {dtype: i32, layout: [..., K]}
over: N
fusion:
  values: top_k(x)
  ids: arg_top_k(x)
