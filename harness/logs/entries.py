"""Reads Trainer's log entries. A printed dictionary and an entry of trainer_state.json are both flat objects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from math import nan
from operator import itemgetter

from harness.logs.table import Table
from harness.logs.text import Piece

STEP, EVALUATION, SUMMARY = range(3)
COLUMNS = ("kind", "seen", "real", "runtime", "rate", "step", "epoch", "loss")
CALLBACK_COLUMNS = (
    "step_s",
    "timed_steps",
    "tokens_per_s",
    "padded_tokens_per_s",
    "peak_allocated_gib",
    "step",
    "epoch",
)
_OBJECT = r"""(?:(?=['"])([^{}\n]*+)|[\r\n]([^{}]*+))\}"""
_PUNCTUATION = bytes.maketrans(b"'\":,", b"    ")
_NUMERALS = frozenset(b"0123456789-")

# For each row that an entry gives: its table, the cells after the line number, and which words fill the rest.
_Layout = list[tuple[str, tuple[int, ...], Callable[[list[bytes]], tuple[bytes, ...]]]]


@dataclass
class Entries:
    logged: Table = field(default_factory=lambda: Table(*COLUMNS))
    measured: Table = field(default_factory=lambda: Table(*CALLBACK_COLUMNS))
    summaries: Table = field(default_factory=lambda: Table("runtime", "samples_per_s"))


def collect(piece: Piece, entries: Entries) -> None:
    cells = {name: table.cells for name, table in vars(entries).items()}
    keys: list[bytes] = []
    layout: _Layout = []
    for line, match in piece.find("{", _OBJECT):
        words = (match[1] or match[2] or "").encode().translate(_PUNCTUATION).split()
        if words[::2] != keys:  # Nearly every entry has the keys of the one before.
            layout = _layout(tuple(b"" if word[0] in _NUMERALS else word for word in words))
            keys = words[::2]
        words.append(b"nan")
        for table, kind, pick in layout:
            try:
                cells[table].fromlist([line, *kind, *map(float, pick(words))])
            except ValueError:
                cells[table].fromlist([line, *kind, *map(_number, pick(words))])


@lru_cache(maxsize=64)
def _layout(words: tuple[bytes, ...]) -> _Layout:
    # A value is the word after its key, so one with spaces in it cannot put the later keys out of step.
    at = {word.decode(): index + 1 for index, word in enumerate(words) if word}

    def pick(*keys: str) -> Callable[[list[bytes]], tuple[bytes, ...]]:
        return itemgetter(*(at.get(key, -1) for key in keys))

    layout: _Layout = [("measured", (), pick(*CALLBACK_COLUMNS))] if "timed_steps" in at else []
    counts = ("num_input_tokens_seen", "num_tokens")
    if "reward" in at and "num_tokens" in at:  # In GRPO and RLOO it is Trainer's count, which never restarts.
        counts = ("num_tokens", "")
    training = (*counts, "train_runtime", "train_tokens_per_second", "step", "epoch")
    if "train_runtime" in at and ("train_loss" in at or "train_samples_per_second" in at):
        layout.append(("logged", (SUMMARY,), pick(*training, "train_loss")))
        layout.append(("summaries", (), pick("train_runtime", "train_samples_per_second")))
    elif "loss" in at or "train_runtime" in at:
        layout.append(("logged", (STEP,), pick(*training, "loss")))
    elif names := [key for key in at if key.endswith("_runtime")]:
        prefix = min(names, key=len).removesuffix("runtime")
        real = "" if f"{prefix}reward" in at else f"{prefix}num_tokens"
        layout.append(
            ("logged", (EVALUATION,), pick("", real, f"{prefix}runtime", "", "step", "epoch", f"{prefix}loss"))
        )
    return layout


def _number(word: bytes) -> float:
    try:
        return float(word)
    except ValueError:
        return nan
