# Small models of several architectures, for the estimator's accuracy on a CPU.
small-llama:
  config: &llama {model_type: llama, hidden_size: 128, intermediate_size: 352, num_hidden_layers: 3,
    num_attention_heads: 4, num_key_value_heads: 2, vocab_size: 2048}
small-mistral: {config: {<<: *llama, model_type: mistral, sliding_window: 64}}
small-qwen3: {config: {<<: *llama, model_type: qwen3, head_dim: 64, tie_word_embeddings: true, vocab_size: 512}}
small-phi3: {config: {<<: *llama, model_type: phi3, pad_token_id: 0, num_key_value_heads: 4}}
small-mixtral: {config: {<<: *llama, model_type: mixtral, num_local_experts: 4, num_experts_per_tok: 2}}
small-gpt2: {config: {model_type: gpt2, n_embd: 128, n_layer: 3, n_head: 4, vocab_size: 1000}}
