# @package _global_
# What the tuned recipes gain over the stock one.
model: llama3.1-8b
batch_size: 2
seq_len: 4096
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: lora,qlora
      recipe: stock,fast,lean
