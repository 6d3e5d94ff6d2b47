# @package _global_
# Speed and memory over the cards of one node. On one card the three strategies are one trial.
model: llama3.1-8b
seq_len: 4096
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: lora,qlora
      strategy: ddp,zero2,fsdp
      gpus: 1,2,4,8
