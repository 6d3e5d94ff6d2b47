# The most tokens/s, for a job with memory to spare: no recomputation, and fused element-wise work.
checkpointing: false
compile: true
loss: chunked
lora:
  bf16: true
qlora:
  upcast: false
