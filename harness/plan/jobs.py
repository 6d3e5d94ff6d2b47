"""The distinct jobs of a sweep."""

from harness.plan.checks import check_settings
from harness.plan.resume import distinct
from harness.plan.sweep import Sweep
from harness.trial.job import Job, Resolver


def jobs_of(sweep: Sweep) -> list[Job]:
    resolver = Resolver(sweep.presets)
    for trial in sweep.trials:
        check_settings(trial)
    return distinct(resolver.resolve(*request) for request in sweep.requests)
