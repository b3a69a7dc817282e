# Llama's block, with a sliding window. Its GGUF files are llama's.
model: mistral
version: 1
like: llama

huggingface:
  names: [mistral, ministral]
  defaults: {num_key_value_heads: 8, max_position_embeddings: 131072, sliding_window: 4096}
  settings:
    window: sliding_window
    slides: not layer_types or layer_types[layer] == 'sliding_attention'
  requires: ["not layer_types or layer_types[layer] in ('full_attention', 'sliding_attention')"]
