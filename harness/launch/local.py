"""Runs a sweep on this machine."""

import logging
import threading
import uuid

from tqdm import tqdm

from harness.estimate.target import target_of
from harness.launch.attempt import attempt
from harness.measure.machine import Machine, cpu, survey
from harness.plan.checks import check_data, check_models, place
from harness.plan.forecast import Forecaster
from harness.plan.resume import Ledger, distinct
from harness.plan.skip import hopeless, tracing_ahead
from harness.plan.sweep import Sweep
from harness.store.folder import read_rows, require_writable, write_row
from harness.store.row import Failure, Row
from harness.trial.job import Job, Resolver

log = logging.getLogger(__name__)


def run_locally(sweep: Sweep, jobs: list[Job]) -> tuple[list[Row], int]:
    """A row for each job, measured now or earlier, and the number of jobs that the budget left undone."""
    options = sweep.options
    require_writable(options.results_dir)
    cancel = threading.Event()
    if options.budget_s:
        timer = threading.Timer(options.budget_s, cancel.set)
        timer.daemon = True
        timer.start()
    machine = survey(sweep.presets) if any(job.trial.device != "cpu" for job in jobs) else Machine()
    jobs = [place(job, machine) for job in jobs]
    if any(job.maximise for job in jobs):
        check_models(jobs)
        jobs = list(map(Forecaster(sweep).settled, jobs))
    jobs = distinct(jobs)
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
    targets = {name: target_of(device.environment, sweep.presets) for name, device in devices.items()}
    with tracing_ahead([(job, target) for job in waiting if (target := targets[job.trial.device])]):
        for done, job in enumerate(progress := tqdm(waiting, unit="trial", disable=not waiting, smoothing=0)):
            progress.set_description(f"{job.trial.model[-30:]} {job.trial.method} {job.trial.seq_len}")
            device, target = devices[job.trial.device], targets[job.trial.device]
            if options.skip_hopeless and target and (reason := hopeless(job, target)):
                skipped = Row.of(job, device.environment, "skipped", failure=Failure(phase="plan", message=reason))
                rows.append(ledger.skipped(job, device.environment) or write_row(options.results_dir, skipped))
            elif row := attempt(job, device, options, sweep_id, cancel):
                rows.append(row)
            else:
                log.warning("budget_s=%g is spent. Run the sweep again for the rest.", options.budget_s)
                return rows, len(waiting) - done
    return rows, 0
