# The language model of Gemma 3: norms after attention and the MLP too, and five sliding layers to each global one.
model: gemma3
version: 1
like: llama

huggingface:
  names: [gemma3_text, gemma3]
  section: text_config
  defaults:
    {vocab_size: 262208, num_attention_heads: 8, num_key_value_heads: 4, head_dim: 256, query_pre_attn_scalar: 256,
     max_position_embeddings: 131072, tie_word_embeddings: true,
     sliding_window: 4096, sliding_window_pattern: 6, rope_theta: 1e6, rope_local_base_freq: 1e4}
  settings:
    embedding_scale: sqrt(hidden_size)
    norm_offset: 1
    attention_scale: 1 / sqrt(query_pre_attn_scalar)
    window: sliding_window
    slides: layer_types[layer] == 'sliding_attention' if layer_types else (layer + 1) % sliding_window_pattern != 0
    rope_base: rope_parameters.full_attention.rope_theta or rope_theta
    rope_scaling: rope_scaling or rope_parameters.full_attention
    sliding_rope_base: rope_local_base_freq
    sliding_rope_scaling: rope_parameters.sliding_attention
    activation: hidden_activation or 'gelu_tanh'
    logit_softcap: final_logit_softcapping
  requires: ["not layer_types or layer_types[layer] in ('full_attention', 'sliding_attention')"]
  ignored_keys: [hidden_act, vision_config, mm_tokens_per_image]
  prefixes: {language_model.: "", model.language_model.: model.}
  tensors:
    q_norm: model.layers.{layer}.self_attn.q_norm
    k_norm: model.layers.{layer}.self_attn.k_norm
    output_norm: model.layers.{layer}.post_attention_layernorm
    mlp_norm: model.layers.{layer}.pre_feedforward_layernorm
    down_norm: model.layers.{layer}.post_feedforward_layernorm
  ignored_tensors: ["*vision_tower.*", "*multi_modal_projector.*"]

# The converter has added 1 to the norms' weights.
gguf:
  names: [gemma3]
  defaults: {attention.sliding_window_pattern: 6, rope.freq_base_swa: 1e4}
  settings:
    embedding_scale: sqrt(embedding_length)
    # The file has no key for it, so llama.cpp knows the 27B model by its 62 layers.
    attention_scale: 1 / sqrt(embedding_length // attention.head_count) if block_count == 62 else None
    window: attention.sliding_window
    slides: (layer + 1) % attention.sliding_window_pattern != 0
    rope_pairs: "'halves'"
    sliding_rope_base: rope.freq_base_swa
    activation: "'gelu_tanh'"
    logit_softcap: final_logit_softcapping
  tensors:
    q_norm: blk.{layer}.attn_q_norm
    k_norm: blk.{layer}.attn_k_norm
    output_norm: blk.{layer}.post_attention_norm
    down_norm: blk.{layer}.post_ffw_norm
