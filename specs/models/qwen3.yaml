# Qwen3: each head of Q and K has an RMS norm before RoPE.
model: qwen3
version: 1
like: qwen2

huggingface:
  names: [qwen3]
  defaults: {head_dim: 128}
  settings: {qkv_bias: attention_bias or False, output_bias: attention_bias or False}
  tensors:
    q_norm: model.layers.{layer}.self_attn.q_norm
    k_norm: model.layers.{layer}.self_attn.k_norm

gguf:
  names: [qwen3]
  tensors:
    q_norm: blk.{layer}.attn_q_norm
    k_norm: blk.{layer}.attn_k_norm
