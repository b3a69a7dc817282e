# Mistral with experts. Its GGUF files are llama's.
model: mixtral
version: 1
like: mistral

huggingface:
  names: [mixtral]
  defaults: {rms_norm_eps: 1e-5, rope_theta: 1e6, sliding_window: null, num_local_experts: 8, num_experts_per_tok: 2}
  settings:
    experts: num_experts or num_local_experts
    active_experts: num_experts_per_tok
  tensors:
    router: ["model.layers.{layer}.block_sparse_moe.gate", "model.layers.{layer}.mlp.gate"]
    expert_gate: model.layers.{layer}.block_sparse_moe.experts.{expert}.w1
    expert_up: model.layers.{layer}.block_sparse_moe.experts.{expert}.w3
    expert_gate_up: model.layers.{layer}.mlp.experts.gate_up_proj
    expert_down:
      - model.layers.{layer}.block_sparse_moe.experts.{expert}.w2
      - model.layers.{layer}.mlp.experts.down_proj
