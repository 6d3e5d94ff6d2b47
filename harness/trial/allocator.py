"""The user's own settings for the CUDA allocator."""

import os
import re

_EXPANDABLE = "expandable_segments:"


def expandable_by_default() -> bool:
    return f"{_EXPANDABLE}True" in _settings()


def other_allocator_settings() -> str:
    """All but expandable_segments, which is a setting of the trial."""
    return ",".join(sorted(setting for setting in _settings() if not setting.startswith(_EXPANDABLE)))


def _settings() -> list[str]:
    # torch reads only the first of these that is set.
    text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    return [setting for setting in re.split(r",(?![^[]*])", text.replace(" ", "")) if setting]
