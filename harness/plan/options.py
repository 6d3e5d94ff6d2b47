"""Settings of a whole sweep. They never sweep, and are no part of a trial."""

from pathlib import Path

from pydantic import Field, field_validator

from harness.files import LOCAL_RESULTS
from harness.trial.settings import Settings, Whole


class Options(Settings):
    results_dir: Path = Field(LOCAL_RESULTS, description="where rows go")
    dry_run: bool = Field(False, description="list the trials with their estimates, and run nothing")
    repeats: Whole = Field(1, ge=1, le=1000, description="rows wanted for each trial")
    force: bool = Field(False, description="measure again what earlier sweeps have measured")
    serial: bool = Field(False, description="run one trial at a time, though several cards are free")
    use_busy_cards: bool = Field(False, description="run on a card that another process uses; such rows are flagged")
    skip_hopeless: bool = Field(True, description="record a trial far beyond the device as skipped, without running it")
    tokens: float | None = Field(None, gt=0, description="for estimate: tokens to train on, which gives hours")
    price_per_gpu_hour: float | None = Field(None, gt=0, description="for estimate, with tokens: gives the cost")
    timeout_s: float = Field(1800, gt=0, description="time allowed for one trial, loading included")
    budget_s: float | None = Field(None, gt=0, description="end the sweep after this long")

    @field_validator("results_dir", mode="before")
    @classmethod
    def _as_typed(cls, folder: object) -> object:
        return Path(str(folder)).expanduser() if isinstance(folder, str | int) else folder
