"""The trials of a table, each checked, and a report of what was assumed."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any

from harness.errors import BadInput
from harness.plan.workloads.rows import KNOWN_COLUMNS, SETTING_OF, Workload, workload_of
from harness.plan.workloads.sheet import Sheet, folded, naming, read_sheet
from harness.trial.job import Job, Resolver
from harness.trial.presets import Presets
from harness.trial.settings import Dimension, Trial, spell

log = logging.getLogger(__name__)
Request = tuple[Trial, Dimension | None]
MOST_NOTES = 40
MOST_LINES_NAMED = 10
_ABOUT_THE_MODEL = {"model", "description", "input_param_b"}  # With one of these, the default model is not meant.
_WORTH_SAYING = (
    "model",
    "method",
    "seq_len",
    "batch_size",
    "precision",
    "checkpointing",
    "lora.rank",
    "lora.targets",
    "strategy",
)


def read_workloads(path: Path, presets: Presets, given: Collection[str]) -> dict[int, Workload]:
    """By their lines. The settings in `given` come from elsewhere, so a row may leave them open."""
    sheet = read_sheet(path, KNOWN_COLUMNS)
    if not sheet.rows:
        raise BadInput(f"{path} has no rows under its header.")
    _refuse_misspelt(sheet)
    workloads = {}
    for line, cells in sheet.rows.items():
        with naming(path, line):
            workload = workloads[line] = workload_of(cells, presets, sheet.mark)
            if cells.keys() & _ABOUT_THE_MODEL and "model" not in (*workload.settings, *given):
                described = f"the description {cells['description']!r}" if cells.get("description") else "it"
                raise BadInput(
                    f"{described} names no model that has a preset. Put a preset, a Hub id or a folder into a "
                    f"model column. The presets: {', '.join(presets.models)}."
                )
            if not workload.settings and not cells.get("description"):
                raise BadInput("it holds no setting.")
    if unread := [name for name in sheet.columns if name not in KNOWN_COLUMNS]:
        log.info("%s: these columns are not settings, and are left aside: %s.", path.name, str(unread)[1:-1])
    return workloads


def requests_of(
    path: Path,
    workloads: dict[int, Workload],
    resolve: Callable[[dict[str, Any]], Iterable[Request]],
    overruled: Collection[str],
    presets: Presets,
) -> list[Request]:
    """`resolve` gives the trials of one row's settings, in which those in `overruled` have no say."""
    # Imported only now, so that a misspelt setting is answered at once.
    from harness.plan.checks import check_models, check_settings

    resolver = Resolver(presets)
    requests: list[Request] = []
    jobs: list[tuple[int, Job]] = []
    notes: dict[str, dict[int, None]] = defaultdict(dict)
    for line, workload in workloads.items():
        with naming(path, line):
            for request in resolve(workload.settings):
                check_settings(request[0])
                requests.append(request)
                jobs.append((line, resolver.resolve(*request)))
                for note in assumptions(workload, request[0], overruled):
                    notes[note][line] = None
    try:
        check_models([job for _, job in jobs])
    except BadInput:  # One by one is far slower, so it is only for finding the line.
        for line, job in jobs:
            with naming(path, line):
                check_models([job])
        raise
    _report(path, notes, len(workloads))
    return requests


def _refuse_misspelt(sheet: Sheet) -> None:
    """Left aside, a `seq_length` column would give every trial the default length."""
    read = {SETTING_OF.get(name) for name in sheet.columns}
    spellings = {
        folded(spelt): name
        for name, setting in SETTING_OF.items()
        for spelt in (name, name.removeprefix("input_"), name.rpartition(".")[2])
        if setting not in read
    }
    for column in (name for name in sheet.columns if name not in KNOWN_COLUMNS):
        if near := difflib.get_close_matches(folded(column), spellings, n=1, cutoff=0.8):
            raise BadInput(
                f"{sheet.path}: the column {column!r} is not a setting. Did you mean {spellings[near[0]]}? "
                "If not, give it another name."
            )


def assumptions(workload: Workload, trial: Trial, overruled: Collection[str] = ()) -> list[str]:
    notes = [note for key, note in workload.assumed.items() if key not in overruled]
    for key in (key for key in overruled if key in workload.settings):
        if (used := spell(attrgetter(key)(trial))) != spell(workload.settings[key]):
            notes.append(f"{key}={used} as the sweep sets it, in place of the table's value")
    for key in _WORTH_SAYING:
        idle = key.partition(".")[0] in trial.idle
        if key not in workload.settings and key not in overruled and not idle:
            notes.append(f"{key}={spell(attrgetter(key)(trial))}, since the table gives none")
    return notes


def _report(path: Path, notes: dict[str, dict[int, None]], rows: int) -> None:
    for note, lines in sorted(notes.items(), key=lambda item: -len(item[1]))[:MOST_NOTES]:
        named = ", ".join(map(str, list(lines)[:MOST_LINES_NAMED]))
        more = f" and {len(lines) - MOST_LINES_NAMED:,} more" if len(lines) > MOST_LINES_NAMED else ""
        place = "every row" if len(lines) == rows else f"line{'s' * (len(lines) > 1)} {named}{more}"
        log.info("Assumed for %s, %s: %s.", path.name, place, note)
    if len(notes) > MOST_NOTES:
        log.info("%d rarer assumptions are not listed. dry_run=true lists the trials.", len(notes) - MOST_NOTES)
