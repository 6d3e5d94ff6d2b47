"""What CUDA does differently from the CPU on which a trace runs. These changes last for the rest of the process."""

import sys
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.integrations import flash_attention

from harness.estimate.costs import Cost, attention_cost
from harness.estimate.hollow import Tracer
from harness.workload.census import keys_seen

# Of ATen/autocast_mode.h's AT_FORALL_FP32 and AT_FORALL_FP32_SET_OPT_DTYPE, those that language models use and that
# the CPU's autocast leaves in 16 bits.
_AUTOCAST_TO_FP32 = (
    *("layer_norm", "rms_norm", "group_norm", "softmax.int", "log_softmax.int", "softplus"),
    *("pow.Tensor_Scalar", "exp", "log", "rsqrt", "cumsum", "sum.dim_IntList", "linalg_vector_norm"),
)
_library = torch.library.Library("aten", "IMPL")


def imitate_cuda(tracer: Tracer, *, has_flash: bool) -> None:
    for name in _AUTOCAST_TO_FP32:
        _autocast_to_fp32(name)
    functional: Any = torch.nn.functional
    functional.dropout = _dropout
    functional.scaled_dot_product_attention = lambda *args, **kwargs: _sdpa(tracer, has_flash, *args, **kwargs)

    vars(modeling_utils)["save_on_cpu"] = lambda **_: _saving_on_host(tracer)

    # flash-attn need not be installed: transformers is told that it is, and its one call into it comes here.
    PreTrainedModel._check_and_adjust_attn_implementation = lambda model, attn_implementation, *_, **__: (
        attn_implementation
    )
    for module in (flash_attention, sys.modules["transformers.modeling_flash_attention_utils"]):
        vars(module)["_flash_attention_forward"] = lambda *args, **kwargs: _flash(tracer, *args, **kwargs)


def _autocast_to_fp32(name: str) -> None:
    packet, _, overload = name.partition(".")
    operation = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def in_fp32(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            halves = (torch.float16, torch.bfloat16)
            return operation(*(a.float() if getattr(a, "dtype", None) in halves else a for a in args), **kwargs)

    _library.impl(name, in_fp32, "AutocastCPU")


def _saving_on_host(tracer: Tracer) -> Any:
    """torch.autograd.graph.save_on_cpu: a saved tensor leaves the card, and a copy of it comes back."""

    def pack(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
        tracer.launches.append(Cost("host_copy", 0, 2 * tensor.nbytes))
        return tensor.shape, tensor.dtype

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: torch.empty(saved[0], dtype=saved[1]))


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """ATen/native/Dropout.cpp: CUDA fuses it and keeps a mask of one byte, where the CPU keeps a whole tensor."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _sdpa(
    tracer: Tracer,
    has_flash: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """ATen/native/transformers/cuda/sdp_utils.cpp. cuDNN's kernel, which Hopper may prefer, counts as flash."""
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    if attn_mask is not None:  # A mask becomes a bias in the query's dtype, anew in every call.
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype) if attn_mask.dtype != query.dtype else attn_mask
    flash = has_flash and attn_mask is None and query.dtype != torch.float32 and query.shape[-1] <= 256
    if not flash and query.shape[1] != key.shape[1]:  # The memory-efficient kernel takes no grouped queries.
        with torch.autocast("cpu", enabled=False):
            quadratic: Any = torch._scaled_dot_product_attention_math
            output: torch.Tensor = quadratic(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=True)[0]
            return output
    seen = keys_seen(key.shape[2], None) if is_causal else key.shape[2]
    fused: torch.Tensor = _fused_attention(*(t.transpose(1, 2) for t in (query, key, value)), attn_mask, seen, tracer)
    return fused.transpose(1, 2)


def _flash(tracer: Tracer, query: Any, key: Any, value: Any, attention_mask: Any, *_: Any, **options: Any) -> Any:
    tensors = [tensor.to(options.get("target_dtype") or tensor.dtype) for tensor in (query, key, value)]
    if attention_mask is not None:  # Padding is cut out, by copying, and put back afterwards.
        tensors = [tensor.clone() for tensor in tensors]
    window = options.get("sliding_window")
    seen = keys_seen(key.shape[1], window if isinstance(window, int) else None)
    output = _fused_attention(*tensors, None, seen, tracer)
    return output if attention_mask is None else output.clone()


class _FusedAttention(torch.autograd.Function):
    """The tensors of mha_fwd and mha_bwd in flash-attn's flash_api.cpp, laid out as batch, position, head, size."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, bias: Any, seen: float, tracer: Tracer) -> Any:
        output = query.new_empty((*query.shape[:-1], value.shape[-1]))
        log_sum_exp = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.seen, ctx.tracer = seen, tracer
        tracer.launches.append(attention_cost(query, seen, backward=False))
        ctx.save_for_backward(query, key, value, bias, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        query, key, value, _, _, log_sum_exp = ctx.saved_tensors
        scratch = [gradient.contiguous()]
        gradients = [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
        scratch += [torch.empty_like(log_sum_exp), query.new_empty(query.shape, dtype=torch.float32)]
        if key.shape[2] != query.shape[2]:  # Keys and values get a gradient for each query head, summed afterwards.
            scratch += [query.new_empty(query.shape) for _ in range(2)]
        ctx.tracer.launches.append(attention_cost(query, ctx.seen, backward=True))
        return *gradients, None, None, None


_fused_attention: Any = _FusedAttention.apply
