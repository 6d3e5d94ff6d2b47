"""How well a job uses further GPUs."""

from collections.abc import Sequence

from harness.store.row import Row
from harness.trial.job import Job


def scaling_efficiencies(rows: Sequence[Row]) -> list[float | None]:
    """For each row of several GPUs, its rate for each GPU over that of the latest sound one-GPU row of the same job."""
    sound = [row.tokens_per_s is not None and not row.spoiled("speed") for row in rows]
    alone = {(row.trial_id, row.environment.kind): row for row, ok in zip(rows, sound, strict=True) if ok}

    def efficiency(row: Row) -> float | None:
        job = Job(trial=row.trial, architecture=row.architecture, data_digest=row.data_digest).having(gpus=1)
        single = alone.get((job.identity, row.environment.kind))
        return (row.tokens_per_s_per_gpu or 0) / single.tokens_per_s if single and single.tokens_per_s else None

    return [efficiency(row) if ok and row.trial.gpus > 1 else None for row, ok in zip(rows, sound, strict=True)]
