"""Counts what a built model holds and what it computes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from harness.workload.model import Model


def size_of(parameter: torch.Tensor) -> int:
    """The number of weights, also where two are packed into a byte."""
    state = getattr(parameter, "quant_state", None)
    return math.prod(state.shape) if state else parameter.numel()


def held_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in {id(tensor): tensor for tensor in tensors}.values())


def weight_bytes(model: Model) -> dict[str, int]:
    """Bytes of parameters and buffers by dtype. "nf4" includes its scales and code books."""
    sizes: Counter[str] = Counter()
    for tensor in (*model.parameters(), *model.buffers()):
        if state := getattr(tensor, "quant_state", None):
            sizes["nf4"] += held_bytes([tensor, *_scales(state)])
        else:
            sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    return dict(sizes)


def optimizer_state(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]


def unquantised_share(model: Model) -> float:
    """The share of the frozen matrices, embeddings and head aside, that quantisation passed over."""
    head = model.get_output_embeddings()
    frozen = [weight for module, weight in _matrices(model) if module is not head and not weight.requires_grad]
    plain = sum(weight.numel() for weight in frozen if not hasattr(weight, "quant_state"))
    return plain / max(sum(map(size_of, frozen)), 1)


def flops_per_token(model: Model, lengths: Iterable[int]) -> float:
    """The useful FLOPs for a token of sequences of these lengths. Recomputation and masked attention are not."""
    config = model.config.get_text_config()
    flops = 0.0
    for module, weight in _matrices(model):
        # A multiply and an add for each weight: in the forward pass, for the input's gradient, and, unless the weight
        # is frozen, for its own gradient.
        passes = 3 if weight.requires_grad else 2
        is_experts = weight.ndim == 3 and not isinstance(module, torch.nn.Conv1d)
        used = getattr(config, "num_experts_per_tok", len(weight)) / len(weight) if is_experts else 1
        flops += 2 * passes * size_of(weight) * used
    if heads := getattr(config, "num_attention_heads", None):
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        # For each key that a query sees: two products forward and four backward, of a multiply and an add each.
        tokens = {length: length * count for length, count in Counter(lengths).items()}
        keys = sum(count * keys_seen(length, window) for length, count in tokens.items() for window in _windows(config))
        flops += 12 * width * keys / sum(tokens.values())
    return flops


def keys_seen(seq_len: int, window: int | None) -> float:
    """How many keys a causal query attends to, on average."""
    span = min(window or seq_len, seq_len)
    return span - span * (span - 1) / (2 * seq_len)


def _windows(config: Any) -> list[int | None]:
    """The sliding window of each attention layer."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    by_kind = {"sliding_attention": window, "full_attention": None, "attention": None}
    by_kind["chunked_attention"] = getattr(config, "attention_chunk_size", None)
    return [by_kind[kind] for kind in kinds if kind in by_kind]


def _matrices(model: Model) -> Iterator[tuple[torch.nn.Module, torch.Tensor]]:
    """Weights that are multiplied. An embedding is looked up, but a head that is tied to it still counts."""
    for module in model.modules():
        if not isinstance(module, torch.nn.Embedding):
            yield from ((module, weight) for weight in module.parameters(recurse=False) if weight.ndim > 1)


def _scales(state: Any) -> list[torch.Tensor]:
    return [state.absmax, state.code, state.offset, state.state2.absmax, state.state2.code]
