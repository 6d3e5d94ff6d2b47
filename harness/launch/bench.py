"""This machine as a place to measure: which rows it still owes, and one job's way from plan to stored rows."""

import threading
import time
from collections.abc import Callable

from harness.estimate.target import target_of
from harness.measure.machine import Device, Machine, cpu, survey
from harness.plan.checks import place
from harness.plan.options import Options
from harness.plan.resume import Ledger, distinct
from harness.plan.skip import hopeless
from harness.process import isolate
from harness.store.folder import read_rows, write_row
from harness.store.row import Failure, Row
from harness.trial.job import Job
from harness.trial.presets import Presets

_FIGURES = ("tokens_per_s", "peak_allocated_bytes", "peak_reserved_bytes", "peak_device_bytes", "energy_j", "mfu")


class Bench:
    def __init__(self, jobs: list[Job], options: Options, presets: Presets, sweep_id: str) -> None:
        """Refuses `jobs` if this machine cannot run one of them."""
        self.options, self.presets, self.sweep_id = options, presets, sweep_id
        self.cancel = threading.Event()
        if options.budget_s:
            timer = threading.Timer(options.budget_s, self.cancel.set)
            timer.daemon = True
            timer.start()
        self.machine = survey(presets) if any(job.trial.device != "cpu" for job in jobs) else Machine()
        self.jobs = distinct(place(job, self.machine) for job in jobs)
        self._ledger = Ledger([])
        self.remember(read_rows(options.results_dir))

    def remember(self, rows: list[Row]) -> None:
        """Take account of stored rows."""
        for row in rows:
            if not self.options.force or row.sweep_id == self.sweep_id:
                self._ledger.add(row)

    def devices(self, job: Job) -> list[Device]:
        """All that could run `job`."""
        return self.machine.cards if job.trial.device == "cuda" else [cpu()] * job.trial.gpus

    def answers(self, job: Job) -> list[Row]:
        """The stored rows that stand for `job` here, up to the number wanted."""
        return self._ledger.answers(job, [device.environment for device in self.devices(job)])[-self.options.repeats :]

    def run(self, job: Job, devices: list[Device], host_trials: Callable[[], int | None] = lambda: None) -> list[Row]:
        """Measure `job` on `devices`, one for each rank. Returns the rows stored, which are none if cancelled."""
        environment = devices[0].environment
        target = target_of(environment, self.presets)
        if self.options.skip_hopeless and target and (reason := hopeless(job, target)):
            skipped = Row.of(job, environment, "skipped", failure=Failure(phase="plan", message=reason))
            return [self._ledger.skipped(job, environment) or self._store(skipped)]
        began = time.monotonic()
        outcome = isolate(
            "harness.launch.ranks:measure_on",
            job,
            devices,
            timeout_s=self.options.timeout_s,
            environment={"CUDA_VISIBLE_DEVICES": ",".join(filter(None, (device.visible_as for device in devices)))},
            cancel=self.cancel,
        )
        if outcome.end == "cancelled":
            return []
        row: Row = outcome.value
        if outcome.end != "returned":
            failure = Failure(phase=outcome.stage, message=outcome.value, memory="host" if outcome.host_oom else None)
            row = Row.of(job, environment, "timeout" if outcome.end == "timeout" else "error", failure=failure)
        return [self._store(row, outcome.output, wall_s=time.monotonic() - began, host_trials=host_trials())]

    def _store(self, row: Row, output: str = "", **notes: object) -> Row:
        row = row.model_copy(update=notes | {"sweep_id": self.sweep_id, "missing": _missing(row)})
        row = write_row(self.options.results_dir, row, output)
        self._ledger.add(row)
        return row


def _missing(row: Row) -> dict[str, str]:
    """The row's reasons for null figures, completed."""
    if row.status != "ok":
        return dict.fromkeys(_FIGURES, f"the trial ended as {row.status}")
    reasons = {
        "mfu": "no peak rate is known for this card and precision",
        "tokens_per_s_within_run_95": "an interval needs three steps",
    }
    return {name: reason for name, reason in reasons.items() if getattr(row, name) is None} | row.missing
