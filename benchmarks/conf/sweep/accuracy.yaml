# @package _global_
device: cpu
precision: fp32
seq_len: 160
batch_size: 2
steps: 3
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: small-llama,small-mistral,small-qwen3,small-phi3,small-mixtral,small-gpt2
      method: lora,qlora,full
      checkpointing: true,false
