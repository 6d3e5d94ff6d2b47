"""What a trace of the workload holds. Reading one needs no torch."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

Part = Literal["weights", "activations", "logits", "gradients", "optimizer"]
Unit = Literal[
    "matmul", "matmul_fp32", "attention", "memory", "link", "host_copy"
]  # What limits a kernel, besides its bytes.
Backend = Literal["cpu", "cuda", "cuda_without_flash"]  # Whose kernels are chosen. Flash attention needs Ampere.


class Work(NamedTuple):
    """All launches of one kind in one phase of an optimizer step."""

    phase: str
    unit: Unit
    launches: int
    flops: float
    bytes: float


class Trace(BaseModel, frozen=True):
    """Loading and the first step. An event `n` takes block n, and `~n` releases it."""

    sizes: list[int]
    parts: list[Part]
    load: list[int]
    step: list[int]
    work: list[Work]
    managed_bytes: int = 0  # A paged optimizer's state, which the allocator never sees.

    def later_step(self) -> list[int]:
        """Every step after the first: what that one made and kept, such as the optimizer's state, is there already."""
        events = set(self.step)
        return [event for event in self.step if ~event in events]


class Untraceable(Exception):
    """The workload does something that cannot be followed without data."""
