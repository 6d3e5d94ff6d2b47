"""Runs a job's ranks, inside the job's own process."""

from harness.measure.machine import Device
from harness.measure.run import measure
from harness.store.row import Row
from harness.trial.job import Job


def measure_on(job: Job, devices: list[Device]) -> Row:
    return measure(job, devices[0].environment)
