# Qwen3 with experts.
model: qwen3moe
version: 1
like: qwen3

huggingface:
  names: [qwen3_moe]
  defaults: {head_dim: null, num_key_value_heads: 4, decoder_sparse_step: 1, num_experts_per_tok: 8}
  settings:
    slides: not layer_types or layer_types[layer] == 'sliding_attention'
    experts: >
      0 if layer in (mlp_only_layers or ()) or (layer + 1) % decoder_sparse_step
      else num_experts or num_local_experts
    active_experts: num_experts_per_tok
    expert_width: moe_intermediate_size
    renormalize: norm_topk_prob or False
  ignored_keys: [max_window_layers]
  tensors:
    router: model.layers.{layer}.mlp.gate
    expert_gate: model.layers.{layer}.mlp.experts.{expert}.gate_proj
    expert_up: model.layers.{layer}.mlp.experts.{expert}.up_proj
    expert_gate_up: model.layers.{layer}.mlp.experts.gate_up_proj
    expert_down:
      - model.layers.{layer}.mlp.experts.{expert}.down_proj
      - model.layers.{layer}.mlp.experts.down_proj

gguf:
  names: [qwen3moe]
  settings: {expert_width: expert_feed_forward_length or feed_forward_length // expert_used_count}
