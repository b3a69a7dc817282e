# Attention of several sequences on a paged cache in any format, by queries that are quantized to int8 in blocks.
op: paged_attention_{format}_a8
kind: attention
inputs:
  q: {dtype: [f32, f16, bf16], layout: [T, H, D], compute: i8}
  paged_k_cache: {format: any, layout: [Pages, Page, Hkv, D]}
  paged_v_cache: {format: any, layout: [Pages, Page, Hkv, Dv]}
  qo_indptr: {dtype: i32, layout: [Bounds]}
  paged_kv_indptr: {dtype: i32, layout: [Bounds]}
  paged_kv_indices: {dtype: i32, layout: [Entries]}
  paged_kv_last_page_len: {dtype: i32, layout: [B]}
output:
  y: {dtype: q, layout: [T, H, Dv]}
