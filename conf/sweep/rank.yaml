# @package _global_
# What a larger adapter costs.
model: llama3.1-8b
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: lora,qlora
      lora.rank: 8,16,32,64,128,256
