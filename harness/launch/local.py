"""Runs a sweep on this machine."""

import logging
import threading
import uuid

from tqdm import tqdm

from harness.launch.attempt import attempt
from harness.measure.machine import Machine, cpu, survey
from harness.plan.checks import check_data, check_models, place
from harness.plan.resume import Ledger, distinct
from harness.plan.sweep import Sweep
from harness.store.folder import read_rows, require_writable
from harness.store.row import Row
from harness.trial.job import Job, Resolver

log = logging.getLogger(__name__)


def run_locally(sweep: Sweep, jobs: list[Job]) -> list[Row]:
    """A row for each job: measured now, or earlier."""
    options = sweep.options
    require_writable(options.results_dir)
    cancel = threading.Event()
    if options.budget_s:
        timer = threading.Timer(options.budget_s, cancel.set)
        timer.daemon = True
        timer.start()
    machine = survey(sweep.presets) if any(job.trial.device != "cpu" for job in jobs) else Machine()
    jobs = distinct(place(job, machine) for job in jobs)
    devices = {"cpu": cpu(), "cuda": next(iter(machine.cards), cpu())}

    ledger = Ledger([] if options.force else read_rows(options.results_dir))
    rows, waiting = [], []
    for job in jobs:
        answers = ledger.answers(job, [devices[job.trial.device].environment])[-options.repeats :]
        rows += answers
        waiting += [job] * (options.repeats - len(answers))
    if rows:
        log.info("%d of %d trials are measured already; force=true runs them again.", len(rows), len(rows + waiting))

    resolver = Resolver(sweep.presets)
    waiting = [resolver.fetch(job) for job in waiting]
    check_models(waiting)
    check_data(waiting)
    sweep_id = uuid.uuid4().hex[:12]
    for job in (progress := tqdm(waiting, unit="trial", disable=not waiting, smoothing=0)):
        progress.set_description(f"{job.trial.model[-30:]} {job.trial.method} {job.trial.seq_len}")
        if (row := attempt(job, devices[job.trial.device], options, sweep_id, cancel)) is None:
            log.warning("budget_s=%g is spent. Run the sweep again for the rest.", options.budget_s)
            break
        rows.append(row)
    return rows
