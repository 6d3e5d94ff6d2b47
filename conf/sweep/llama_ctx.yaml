# @package _global_
# Speed and memory against context length.
batch_size: 1
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: llama2-7b,llama3.1-8b
      method: lora,qlora
      seq_len: 2048,4096,8192,16384,32768
