"""One attempt at one job: a process, and a row however it ends."""

import threading
import time

from harness.measure.machine import Device
from harness.plan.options import Options
from harness.process import isolate
from harness.store.folder import write_row
from harness.store.row import Failure, Row
from harness.trial.job import Job


def attempt(job: Job, device: Device, options: Options, sweep_id: str, cancel: threading.Event) -> Row | None:
    """The stored row, or None if the attempt was cancelled."""
    began, environment = time.monotonic(), device.environment
    if job.trial.compute == "fp32":  # The card's peak rate is for 16 bits.
        environment = environment.model_copy(update={"peak_flops_per_s": None})
    outcome = isolate(
        "harness.measure.run:measure",
        job,
        environment,
        timeout_s=options.timeout_s,
        environment={"CUDA_VISIBLE_DEVICES": device.visible_as},
        cancel=cancel,
    )
    if outcome.end == "cancelled":
        return None
    if outcome.end == "returned":
        row: Row = outcome.value
    else:
        failure = Failure(phase=outcome.stage, message=outcome.value)
        row = Row.of(job, environment, "timeout" if outcome.end == "timeout" else "error", failure=failure)
    notes = {"sweep_id": sweep_id, "wall_s": time.monotonic() - began, "missing": _missing(row)}
    return write_row(options.results_dir, row.model_copy(update=notes), outcome.output)


def _missing(row: Row) -> dict[str, str]:
    """The row's reasons for null figures, completed."""
    if row.status != "ok":
        figures = (
            "tokens_per_s",
            "peak_allocated_bytes",
            "peak_reserved_bytes",
            "peak_device_bytes",
            "energy_j",
            "mfu",
        )
        return dict.fromkeys(figures, f"the trial ended as {row.status}")
    reasons = {
        "mfu": "no peak rate is known for this card and precision",
        "tokens_per_s_within_run_95": "an interval needs three steps",
    }
    return {name: reason for name, reason in reasons.items() if getattr(row, name) is None} | row.missing
