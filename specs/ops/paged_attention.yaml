# Attention of several sequences on a paged cache of floats.
op: paged_attention
kind: attention
inputs:
  q: {dtype: [f32, f16, bf16], layout: [T, H, D]}
  paged_k_cache: {dtype: [f16, f32, bf16], layout: [Pages, Page, Hkv, D]}
  paged_v_cache: {dtype: [f16, f32, bf16], layout: [Pages, Page, Hkv, Dv]}
  qo_indptr: {dtype: i32, layout: [Bounds]}
  paged_kv_indptr: {dtype: i32, layout: [Bounds]}
  paged_kv_indices: {dtype: i32, layout: [Entries]}
  paged_kv_last_page_len: {dtype: i32, layout: [B]}
output:
  y: {dtype: q, layout: [T, H, Dv]}
