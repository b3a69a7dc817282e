# The k experts with the largest logits, and weights that sum to 1 over those.
op: route_renormalized
kind: reduce
inputs:
  x: {dtype: [f32, f16, bf16], layout: [..., E]}
output:
  weights: {dtype: f32, layout: [..., S]}
  ids: {dtype: i32, layout: [..., S]}
over: E
fusion:
  weights: softmax(top_k(x))
  ids: arg_top_k(x)
