# The least memory, for the longest context or the smallest card.
checkpointing: true
checkpoint_offload: true
loss: chunked
expandable_segments: true
lora:
  bf16: true
qlora:
  upcast: false
