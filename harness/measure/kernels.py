"""Finds the attention kernel that really ran."""

from typing import Any

import torch

# By the start of the name of the node that each kernel leaves in the autograd graph.
_KERNELS = {
    "ScaledDotProductFlashAttentionForCpu": "sdpa_flash_cpu",
    "ScaledDotProductFlashAttention": "sdpa_flash",
    "ScaledDotProductEfficientAttention": "sdpa_efficient",
    "ScaledDotProductCudnnAttention": "sdpa_cudnn",
    "SafeSoftmax": "sdpa_math",
    "FlashAttn": "flash_attn",
}


def attention_kernel(loss: torch.Tensor, requested: str) -> str:
    """SDPA picks its kernel call by call, and may fall back to a quadratic one. Several are joined by "+"."""
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    names = {node.name() for node in seen}
    found = {next((kernel for start, kernel in _KERNELS.items() if name.startswith(start)), "") for name in names}
    kernels = {requested if kernel == "flash_attn" else kernel for kernel in found if kernel}
    return "+".join(sorted(kernels)) or ("eager" if requested == "eager" else "unknown")
