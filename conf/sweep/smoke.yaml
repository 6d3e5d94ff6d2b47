# @package _global_
# A few seconds on any machine. fp32, because bf16 is slow on many CPUs.
model: tiny
device: auto
precision: fp32
seq_len: 128
stop:
  max_s: 3
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: lora,qlora
