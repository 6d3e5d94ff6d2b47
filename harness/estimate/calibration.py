"""What the rows of one kind of device say about it."""

import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel

from harness import cache
from harness.estimate.allocator import MIB
from harness.estimate.evidence import Observation
from harness.estimate.footprint import footprint, prepare, trace_key
from harness.estimate.shipped import shipped_work
from harness.estimate.speed import SpeedModel, Timing, pooled
from harness.estimate.target import CONTEXT_BYTES, Target
from harness.estimate.trace import Untraceable

MOST_JOBS = 32  # Each costs a trace, and more add little to so few constants.
_OWN_NOISE = 0.03
# Another trainer on older libraries may be this much faster or slower, and all rows of one source are off alike, so
# together they get the weight of one.
_SOURCE_NOISE = 0.2
_CONTEXT_SPREAD = 128 * MIB


class Correction(NamedTuple):
    """A value with its standard deviation."""

    value: float
    spread: float

    def given(self, seen: Sequence[float]) -> "Correction":
        """The median of `seen`, with this prior as one more vote. Alone, a wild row moves it only a little."""
        if len(seen) == 1:
            seen = [min(max(seen[0], self.value - 3 * self.spread), self.value + 3 * self.spread)]
        value = statistics.median([self.value, *seen])
        return Correction(value, pooled(self.spread, [each - value for each in seen]))


class Calibration(BaseModel, frozen=True):
    allocated: Correction  # The logarithm of measured over traced.
    reserved: Correction
    context: Correction  # Bytes outside the allocator.
    capacity_bytes: int
    speed: SpeedModel
    memory_rows: int
    speed_rows: int
    published_rows: int

    @classmethod
    def of(cls, target: Target, evidence: Sequence[Observation], *, expandable: bool) -> Self:
        own = [seen for seen in evidence if seen.target.name == target.name and seen.figures]
        question = [target.name, target.card.model_dump(), expandable, [s.row.id if s.row else s.cells for s in own]]
        return cache.recall(cls, question) or cache.keep(question, cls._fit(target, own, expandable))

    @classmethod
    def _fit(cls, target: Target, evidence: list[Observation], expandable: bool) -> Self:
        chosen = _spread_out(evidence)
        # Memory depends on library releases and on the allocator's mode, so only like rows may bend it.
        alike = [s for s in chosen if s.is_current and s.job.trial.expandable_segments == expandable]
        timed = [seen for seen in chosen if "tokens_per_s" in seen.figures]
        shipped = shipped_work()
        prepare((s.job, target) for s in (*alike, *(s for s in timed if trace_key(s.job, target) not in shipped)))

        sources = Counter(seen.cells["source"] for seen in timed if seen.cells)
        timings, ratios = [], {"allocated": list[float](), "reserved": list[float]()}
        for seen in timed:
            with contextlib.suppress(Untraceable):
                work = shipped.get(trace_key(seen.job, target)) or footprint(seen.job, target).work
                step_s = seen.job.trial.step_tokens / seen.figures["tokens_per_s"]
                noise = _SOURCE_NOISE * sources[seen.cells["source"]] ** 0.5 if seen.cells else _OWN_NOISE
                timings.append(Timing(work, step_s, noise))
        for seen in alike:
            for name, found in ratios.items():
                if measured := seen.figures.get(f"peak_{name}_bytes"):
                    with contextlib.suppress(Untraceable):
                        found.append(math.log(measured / getattr(footprint(seen.job, target), name)))
        contexts = [
            seen.figures["peak_device_bytes"] - seen.figures["peak_reserved_bytes"]
            for seen in evidence
            if {"peak_device_bytes", "peak_reserved_bytes"} <= seen.figures.keys()
            and "paged" not in seen.job.trial.optimizer
        ]
        capacities = [size for seen in evidence if seen.row and (size := seen.row.environment.capacity_bytes)]
        published = sum(seen.origin == "published" for seen in timed)
        return cls(
            allocated=Correction(0, 0.04 if target.is_gpu else 0.015).given(ratios["allocated"]),
            reserved=Correction(0, 0.08).given(ratios["reserved"]),
            context=Correction(CONTEXT_BYTES, _CONTEXT_SPREAD).given(contexts) if target.is_gpu else Correction(0, 0),
            capacity_bytes=statistics.median_low(capacities or [target.capacity_bytes]),
            speed=SpeedModel.fit(timings, target),
            memory_rows=len(ratios["allocated"]),
            speed_rows=len(timings) - published,
            published_rows=published,
        )


def _spread_out(evidence: list[Observation]) -> list[Observation]:
    """The fullest and latest row of each job, and of those at most MOST_JOBS, besides the published ones."""
    ours = sorted((s for s in evidence if s.row), key=lambda seen: (seen.is_current, len(seen.figures)))
    best = {seen.row.trial_id: seen for seen in ours if seen.row}
    # An identity is a hash, so this order is a fair sample, and one that new rows hardly change.
    sample = sorted(best, key=lambda identity: (not best[identity].is_current, identity))[:MOST_JOBS]
    return [best[identity] for identity in sample] + [seen for seen in evidence if seen.origin == "published"]
