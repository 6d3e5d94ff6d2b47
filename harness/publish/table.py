"""Tables for a terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from harness.publish.scaling import scaling_efficiencies
from harness.store.row import Row
from harness.trial.settings import Trial, flatten, spell

Columns = dict[str, list[str]]
NOTHING = "-"
_ALWAYS = ("model", "method", "seq_len", "batch_size")


def gib(size: float | None) -> str:
    return NOTHING if size is None else f"{size / 2**30:.{4 if 0 < size < 2**27 else 2}f}"


def number(value: float | None, form: str = ",.0f") -> str:
    return NOTHING if value is None else format(value, form)


def table(columns: Columns) -> str:
    """Columns with nothing in them are left out."""
    filled = {name: cells for name, cells in columns.items() if any(cell not in ("", NOTHING) for cell in cells)}
    align = ["right" if all(cell[:1] in "0123456789±+-" for cell in cells) else "left" for cells in filled.values()]
    return tabulate(filled, headers="keys", disable_numparse=True, colalign=align)


def settings_columns(trials: Sequence[Trial]) -> Columns:
    """The main settings, and any other that varies."""
    spelled = {trial: flatten(trial.model_dump()) for trial in set(trials)}
    keys = flatten(Trial().model_dump())
    shown = [key for key in keys if key in _ALWAYS or len({settings[key] for settings in spelled.values()}) > 1]
    each = [spelled[trial] for trial in trials]
    return {key: [_printable(settings[key]) for settings in each] for key in shown}


def rows_table(rows: Sequence[Row], folder: Path) -> str:
    devices = [row.environment.gpu or row.environment.device for row in rows]
    results: Columns = {
        "on": devices,
        "status": [row.status for row in rows],
        "tokens/s": [number(row.tokens_per_s) for row in rows],
        "each GPU": [number(row.tokens_per_s_per_gpu if row.trial.gpus > 1 else None) for row in rows],
        "scaling": [number(efficiency, ".0%") for efficiency in scaling_efficiencies(rows)],
        "within run": [NOTHING if row.margin is None else f"±{row.margin:.1%}" for row in rows],
        "with padding": [
            number(r.padded_tokens_per_s if r.step_tokens != r.step_padded_tokens else None) for r in rows
        ],
        "MFU": [number(row.mfu, ".0%") for row in rows],
        "allocated GiB": [gib(row.peak_allocated_bytes) for row in rows],
        "reserved GiB": [gib(row.peak_reserved_bytes) for row in rows],
        "NVML GiB": [gib(row.peak_device_bytes) for row in rows],
        "flags": [" ".join(flag.name for flag in row.flags) for row in rows],
    }
    flags = {flag.name: flag for row in rows for flag in row.flags}
    notes = [f"{name} (spoils {' and '.join(flag.spoils)}): {flag.detail}" for name, flag in flags.items()]
    notes += [failure_note(row, folder) for row in rows if row.failure]
    return "\n".join([table(settings_columns([row.trial for row in rows]) | results), *([""] if notes else []), *notes])


def failure_note(row: Row, folder: Path) -> str:
    trial, failure = row.trial, row.failure
    assert failure is not None
    place = failure.phase if failure.rank is None else f"{failure.phase} on rank {failure.rank}"
    cause = f"asked for {gib(failure.requested_bytes)} GiB" if failure.requested_bytes else failure.message
    log = f" (log: {folder / failure.log})" if failure.log and row.status != "oom" else ""
    return _printable(f"{name_of(trial)}: {row.status} in {place}: {cause}{log}")


def name_of(trial: Trial) -> str:
    ranks = f" {trial.strategy}×{trial.gpus}" if trial.gpus > 1 else ""
    return _printable(f"{trial.model} {trial.method} {trial.batch_size}×{trial.seq_len}{ranks}")


def _printable(value: Any) -> str:
    """Control characters in a user's text would drive the terminal."""
    text = spell(value)
    return text if text.isprintable() else repr(text)[1:-1]
