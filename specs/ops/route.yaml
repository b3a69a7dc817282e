# The k experts with the largest logits, and their weights in a softmax over all experts.
op: route
kind: reduce
inputs:
  x: {dtype: [f32, f16, bf16], layout: [..., E]}
output:
  weights: {dtype: f32, layout: [..., S]}
  ids: {dtype: i32, layout: [..., S]}
over: E
fusion:
  weights: top_k(softmax(x))
  ids: arg_top_k(x)
