# Llama 1 to 3, and models with its block, such as SmolLM2. The other architectures say how they differ from it.
model: llama
version: 1

huggingface:
  names: [llama]
  defaults: {rms_norm_eps: 1e-6, max_position_embeddings: 2048, tie_word_embeddings: false, hidden_act: silu}
  settings:
    layers: num_hidden_layers
    vocabulary: vocab_size
    hidden: hidden_size
    context: max_position_embeddings
    tied: tie_word_embeddings
    epsilon: rms_norm_eps
    heads: num_attention_heads
    kv_heads: num_key_value_heads
    head_size: head_dim
    qkv_bias: attention_bias or False
    output_bias: attention_bias or False
    rope_base: rope_parameters.rope_theta or rope_theta
    rope_scaling: rope_scaling or rope_parameters
    rope_fraction: rope_parameters.partial_rotary_factor or partial_rotary_factor
    rope_original_context: original_max_position_embeddings
    mlp_width: intermediate_size
    mlp_bias: mlp_bias or False
    activation: hidden_act
  requires: [is_causal != False]
  ignored_keys: [
    _*, "*_token_id", "*_token_index", "*_version", "*drop*", "*dtype", "*quantization*", "output_*", "*_length",
    architectures, auto_map, attn_implementation, "*flash_att*", initializer_*, pretraining_tp, "*logits_to_keep",
    router_aux_loss_coef, router_jitter_noise, num_beam*, num_return_sequences, "*_penalty", temperature,
    top_k, top_p, typical_p,
  ]
  tensors:
    embedding: model.embed_tokens
    attention_norm: model.layers.{layer}.input_layernorm
    q: model.layers.{layer}.self_attn.q_proj
    k: model.layers.{layer}.self_attn.k_proj
    v: model.layers.{layer}.self_attn.v_proj
    output: model.layers.{layer}.self_attn.o_proj
    mlp_norm: model.layers.{layer}.post_attention_layernorm
    gate: model.layers.{layer}.mlp.gate_proj
    up: model.layers.{layer}.mlp.up_proj
    down: model.layers.{layer}.mlp.down_proj
    final_norm: model.norm
    head: lm_head
  ignored_tensors: ["*.rotary_emb.inv_freq"]

# llama.cpp's converter gives Mistral and Mixtral this name too.
gguf:
  names: [llama]
  settings:
    layers: block_count
    vocabulary: vocab_size
    hidden: embedding_length
    context: context_length
    epsilon: attention.layer_norm_rms_epsilon
    heads: attention.head_count
    kv_heads: attention.head_count_kv
    head_size: attention.key_length
    rope_pairs: "'adjacent'"  # the converter reorders the rows of q and k
    rope_base: rope.freq_base
    rope_scaling: "rope.scaling or {'factor': rope.scale_linear}"
    rope_width: rope.dimension_count
    mlp_width: feed_forward_length
    experts: expert_count
    active_experts: expert_used_count
    expert_width: expert_feed_forward_length
  requires:
    - attention.causal != False
    - attention.value_length in (None, attention.key_length or embedding_length // attention.head_count)
  ignored_keys: [tensor_data_layout, use_parallel_residual]  # early converters wrote them, and nothing reads them
  tensors:
    embedding: token_embd
    rope_factors: rope_freqs
    rope_long_factors: rope_factors_long
    rope_short_factors: rope_factors_short
    attention_norm: blk.{layer}.attn_norm
    q: blk.{layer}.attn_q
    k: blk.{layer}.attn_k
    v: blk.{layer}.attn_v
    qkv: blk.{layer}.attn_qkv
    output: blk.{layer}.attn_output
    mlp_norm: blk.{layer}.ffn_norm
    gate: blk.{layer}.ffn_gate
    up: blk.{layer}.ffn_up
    down: blk.{layer}.ffn_down
    router: blk.{layer}.ffn_gate_inp
    expert_gate: ["blk.{layer}.ffn_gate_exps", "blk.{layer}.ffn_gate.{expert}"]
    expert_up: ["blk.{layer}.ffn_up_exps", "blk.{layer}.ffn_up.{expert}"]
    expert_down: ["blk.{layer}.ffn_down_exps", "blk.{layer}.ffn_down.{expert}"]
    final_norm: output_norm
    head: output
