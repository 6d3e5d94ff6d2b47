# @package _global_
# One job on models of 1B to 14B parameters.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: llama3.2-1b,llama3.2-3b,phi3-mini,mistral-7b,qwen2.5-7b,llama3.1-8b,qwen3-8b,llama2-13b,qwen2.5-14b
      method: lora,qlora
