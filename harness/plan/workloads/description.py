"""What a description such as "Llama 2 7B LoRA bf16 ctx=8192 bs=1 with GC+FA2" says about a trial."""

import functools
import re

from harness.errors import BadInput
from harness.trial.presets import Presets

_SIZE = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?) ?b\b", re.IGNORECASE)
_NOT = r"\b(?:no|without|w/o)[ -]"
_GC = r"(?:GC|(?:gradient )?checkpointing)\b"
_FA2 = r"(?:FA-?2|flash[ _-]?att(?:entio)?n[ _-]?2)\b"
_NUMBER = r" ?= ?(\d[\w.,]*\w|\d)"
# For each setting the first pattern that occurs holds. Without a value, it gives the text that it captures.
_PHRASES = [
    (setting, re.compile(pattern, re.IGNORECASE), value)
    for setting, pattern, value in (
        ("method", r"\bq-?[ld]ora\b", "qlora"),
        ("method", r"\b[ld]ora\b", "lora"),
        ("method", r"\bfull\b", "full"),
        ("lora.dora", r"\bq?dora\b", "true"),
        ("precision", r"\b(bf16|fp16|fp32)\b", None),
        ("seq_len", rf"\bctx{_NUMBER}", None),
        ("batch_size", rf"\bbs{_NUMBER}", None),
        ("lora.rank", rf"\br{_NUMBER}", None),
        ("checkpointing", _NOT + _GC, "false"),
        ("checkpointing", rf"\b{_GC}", "true"),
        ("attention", _NOT + _FA2, "sdpa"),
        ("attention", rf"\b{_FA2}", "FA2"),
    )
]


def settings_in(description: str) -> dict[str, str]:
    """As the text of cells. The model is not among them."""
    found: dict[str, str] = {}
    for setting, pattern, value in _PHRASES:
        if setting not in found and (match := pattern.search(description)):
            found[setting] = value or match[1]
    return found


def model_in(description: str, presets: Presets) -> str | None:
    spans = {
        name: match.span()
        for name, model in presets.models.items()
        # "Tiny Llama 1.1B" is not the test model `tiny`.
        if (match := _pattern(name).search(description)) and (model.hub or size_of(name) or not size_of(description))
    }
    widest = [
        name
        for name, (start, end) in spans.items()
        if not any(other != (start, end) and other[0] <= start and end <= other[1] for other in spans.values())
    ]
    if len(widest) > 1:
        raise BadInput(f"the description names both {widest[0]} and {widest[1]}. Add a model column.")
    return next(iter(widest), None)


def size_of(name: str) -> float | None:
    """The billions of parameters that a name states."""
    return float(match[1]) if (match := _SIZE.search(name)) else None


@functools.cache
def _pattern(preset: str) -> re.Pattern[str]:
    words = re.findall(r"\d+(?:\.\d+)*|[^\W\d_]+", preset)
    return re.compile(r"(?<![^\W_])" + r"(?!(?<=\d)\d)[\s_-]*".join(map(re.escape, words)) + r"(?![^\W_])", re.I)
