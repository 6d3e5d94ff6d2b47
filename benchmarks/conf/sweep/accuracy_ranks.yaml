# @package _global_
device: cpu
precision: fp32
seq_len: 160
steps: 3
gpus: 2
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: small-llama,small-qwen3,small-gpt2
      method: lora,qlora,full
      strategy: ddp,zero2,fsdp
