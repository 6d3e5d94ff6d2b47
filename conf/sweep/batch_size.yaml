# @package _global_
# Speed and memory against batch size.
model: llama3.1-8b
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: lora,qlora
      batch_size: 1,2,4,8,16
