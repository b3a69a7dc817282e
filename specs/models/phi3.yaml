# Phi-3 and Phi-4: Llama's block, with one matrix for Q, K and V, and one for gate and up.
model: phi3
version: 1
like: llama

huggingface:
  names: [phi3]
  defaults: {rms_norm_eps: 1e-5, max_position_embeddings: 4096, original_max_position_embeddings: 4096}
  settings: {window: sliding_window}
  ignored_keys: [full_attn_mod, interpolate_factor]  # Phi-4-mini has them, and nothing reads them
  tensors:
    {q: null, k: null, v: null, gate: null, up: null,
     qkv: "model.layers.{layer}.self_attn.qkv_proj", gate_up: "model.layers.{layer}.mlp.gate_up_proj"}

gguf:
  names: [phi3]
  settings: {rope_pairs: "'halves'"}
  ignored_keys: [attention.sliding_window]  # converters have written wrong values, so llama.cpp ignores it too
  tensors: {gate: null, up: null, gate_up: "blk.{layer}.ffn_up"}
