"""Traces the harness's own workload. It changes torch for good, so it runs in a process of its own."""

import gc
import itertools
from collections import Counter

import torch

from harness.estimate.collectives import join_imaginary_group
from harness.estimate.costs import Cost
from harness.estimate.cuda import imitate_cuda
from harness.estimate.hollow import Tracer
from harness.estimate.trace import Backend, Part, Trace, Work
from harness.trial.job import Job
from harness.workload import census
from harness.workload.anatomy import vocab_size
from harness.workload.batches import Batch, batches
from harness.workload.step import Phase, Training, build

PAGED_FROM = 100_000  # bitsandbytes keeps state of this many elements in managed memory.


def trace(job: Job, backend: Backend, padded: bool) -> Trace:
    """`job` has random weights and synthetic data; `padded` says whether its batches are to hold padding."""
    trial, device = job.trial, torch.device("cpu")
    tracer = Tracer(
        most_real_integers=2 * trial.batch_size * trial.seq_len + 1024, ranks=trial.gpus, cuda=backend != "cpu"
    )
    if trial.gpus > 1:
        join_imaginary_group(trial.gpus)
    if backend != "cpu":
        imitate_cuda(tracer, has_flash=backend == "cuda")
    gc.disable()  # Collecting takes a third of the time, and a real run cannot count on it within a step either.
    with tracer.tracing():
        model = build(job, device)
        weights = len(tracer.sizes)
        training = Training(model, trial, device)
    gc.collect()
    loaded, buckets = len(tracer.events), range(weights, len(tracer.sizes))  # DDP's.

    # From the second on, micro-batches are alike: each adds to gradients that are there already.
    micro_batches = list(itertools.islice(batches(job.having(gpus=1), vocab_size(model)), min(trial.grad_accum, 2)))
    if padded:
        _pad(micro_batches)
    launches: list[Counter[Cost]] = []
    phases: list[Phase] = []
    gradients: set[int | None] = set()
    updating = 0

    def begin(phase: Phase) -> None:
        nonlocal updating
        launches.append(tracer.take_launches())
        phases.append(phase)
        if phase == "optimizer":
            gradients.update(tracer.block_of(census.local(p.grad)) for p in training.trainable if p.grad is not None)
            updating = len(tracer.sizes)

    with tracer.tracing():
        training.step(micro_batches, 1, begin)
    launches.append(tracer.take_launches())

    def part(block: int) -> Part:
        if block < weights or block >= updating:
            return "weights" if block < weights else "optimizer"
        if block in gradients or block in buckets:
            return "gradients"
        return "logits" if tracer.widths[block] == vocabulary else "activations"

    vocabulary = vocab_size(model)
    state = census.optimizer_state(training.optimizer) if trial.optimizer.startswith("paged") else []
    managed = {tracer.block_of(tensor): tensor.nbytes for tensor in state if tensor.numel() >= PAGED_FROM}
    repeats = [1, 1, *[trial.grad_accum - 1] * (len(phases) - 3), 1]
    return Trace(
        sizes=tracer.sizes,
        parts=list(map(part, range(len(tracer.sizes)))),
        load=tracer.events[:loaded],
        step=[event for event in tracer.events[loaded:] if event not in managed],
        work=_total(phases, launches[1:], repeats),
        managed_bytes=sum(managed.values()),
    )


def _pad(micro_batches: list[Batch]) -> None:
    """One padded token is enough to make the model build a mask."""
    for batch in micro_batches:
        batch["attention_mask"][:, -1] = 0


def _total(phases: list[Phase], launches: list[Counter[Cost]], repeats: list[int]) -> list[Work]:
    totals: dict[tuple[object, ...], Work] = {}
    for phase, costs, times in zip(phases, launches, repeats, strict=True):
        for cost, count in costs.items():
            n, key = count * (1 if cost.unit == "link" and phase == "backward" else times), (phase, cost.unit)
            so_far = totals.get(key, Work(phase, cost.unit, 0, 0, 0))
            totals[key] = so_far._replace(
                launches=so_far.launches + n, flops=so_far.flops + n * cost.flops, bytes=so_far.bytes + n * cost.bytes
            )
    return list(totals.values())
