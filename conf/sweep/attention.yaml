# @package _global_
# Attention kernels against context length. Needs the flash extra.
model: llama3.1-8b
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      attention: eager,sdpa,flash_attention_2
      seq_len: 2048,8192,32768
