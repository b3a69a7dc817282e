# Qwen2 and Qwen2.5: Llama's block, with biases for Q, K and V.
model: qwen2
version: 1
like: llama

huggingface:
  names: [qwen2]
  defaults: {num_key_value_heads: 32, max_position_embeddings: 32768, sliding_window: 4096, max_window_layers: 28}
  settings:
    qkv_bias: true
    output_bias: false
    window: sliding_window if use_sliding_window else None
    slides: layer_types[layer] == 'sliding_attention' if layer_types else layer >= max_window_layers
  requires: ["not layer_types or layer_types[layer] in ('full_attention', 'sliding_attention')"]

gguf:
  names: [qwen2]
  settings: {rope_pairs: "'halves'"}
