"""A measurement as a line of the data set. Nothing private gets past here: no path, and no message of a failure."""

import contextlib
import functools
from datetime import UTC
from typing import Any

from harness.estimate.estimator import Estimate
from harness.plan.workloads.columns import REFERENCE
from harness.plan.workloads.sheet import Cells
from harness.publish.dataset.columns import SETTINGS, VERSION_OF, cell, error_pct, gib
from harness.publish.dataset.measurements import Measurement
from harness.store.row import Row
from harness.trial.job import BYTES, digest
from harness.trial.presets import Presets
from harness.trial.settings import flatten

_METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "full"}


def measured_line(measurement: Measurement, estimate: Estimate | None, presets: Presets) -> Cells:
    row, timed = measurement.row, measurement.timed
    low, high = (timed and timed.tokens_per_s_within_run_95) or (None, None)
    adapters = 0 if row.trial.method == "full" else row.trainable_parameters or 0
    return _common(measurement, presets) | {
        "expected_peak_vram_gb": gib(row.peak_device_bytes),
        "validation_status": "confirmed",
        "input_param_b": cell((row.parameters - adapters) / 1e9, 4) if row.parameters else "",
        "source": f"Measured with finetune-harness on {row.environment.device}",
        "source_url": "",
        "peak_allocated_gib": gib(row.peak_allocated_bytes),
        "peak_reserved_gib": gib(row.peak_reserved_bytes),
        "peak_device_gib": gib(row.peak_device_bytes),
        "tokens_per_s": cell(timed and timed.tokens_per_s, 1),
        "tokens_per_s_low": cell(low, 1),
        "tokens_per_s_high": cell(high, 1),
        "attention_kernel": cell(row.attention_kernel),
        **_estimated(row, estimate),
    }


def out_of_memory_line(measurement: Measurement, presets: Presets) -> Cells:
    failure = measurement.row.failure
    facts = {"failed_in": failure.phase, "requested_gib": gib(failure.requested_bytes)} if failure else {}
    return _common(measurement, presets) | facts


def _estimated(row: Row, estimate: Estimate | None) -> Cells:
    if not (estimate and estimate.peak_device_bytes and (peak := row.peak_device_bytes)):
        return dict.fromkeys(("harness_estimate_gib", "harness_error_pct", "least_capacity_gib"), "")
    outside_allocator = max(peak - (row.peak_reserved_bytes or peak), 0)
    floor = (row.peak_allocated_bytes or 0) + outside_allocator
    return {
        "harness_estimate_gib": gib(estimate.peak_device_bytes),
        "harness_error_pct": error_pct(estimate.peak_device_bytes, peak),
        "least_capacity_gib": gib(min(max(estimate.least_capacity_bytes, floor), peak)),
    }


def _common(measurement: Measurement, presets: Presets) -> Cells:
    row, environment = measurement.row, measurement.row.environment
    settings = _public_settings(row, presets)
    versions = {"python": environment.python, "cuda": environment.cuda, "driver": environment.driver}
    versions |= environment.libraries
    return {
        "description": _description(row, settings["model"]),
        **{name: cell(settings.get(column.setting)) for name, column in REFERENCE.items() if column.setting},
        "input_precision": "nf4" if row.trial.method == "qlora" else row.trial.precision,
        "card": environment.device,
        "card_capacity_gib": gib(environment.capacity_bytes),
        **{column: cell(versions.get(name)) for name, column in VERSION_OF.items()},
        "allocator_settings": environment.allocator,
        **{name: cell(settings.get(name)) for name in SETTINGS},
        "runs": cell(measurement.runs),
        "measured_on": row.created.astimezone(UTC).date().isoformat(),
        "measurement_id": measurement.id,
    }


def _public_settings(row: Row, presets: Presets) -> dict[str, Any]:
    """Without those that had no effect."""
    trial = row.trial
    settings = flatten(trial.model_dump(exclude=trial.idle))
    if not presets.model(trial.model) and not _came_from_the_hub(trial.model):
        settings["model"] = f"local-{digest(row.architecture)[:8]}"
    if trial.data != "synthetic":
        settings["data"] = f"file-{(row.data_digest or '')[:8]}"
        if trial.tokenizer not in ("auto", BYTES) and not _came_from_the_hub(trial.tokenizer):
            settings["tokenizer"] = "local"
    return settings


@functools.cache
def _came_from_the_hub(name: str) -> bool:
    """A relative path can look just like a Hub id, so only the Hub's cache on this machine can tell."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        return any(isinstance(try_to_load_from_cache(name, file), str) for file in ("config.json", "tokenizer.json"))
    return False


def _description(row: Row, model: str) -> str:
    trial = row.trial
    rank = "" if trial.method == "full" else f" r={trial.lora.rank}"
    ranks = f" on {trial.gpus} GPUs ({trial.strategy})" if trial.gpus > 1 else ""
    return (
        f"{model} {_METHODS[trial.method]}{rank} {trial.precision} ctx={trial.seq_len} bs={trial.batch_size} "
        f"{'with' if trial.checkpointing else 'without'} GC{ranks}"
    )
