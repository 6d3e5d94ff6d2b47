"""Whole commands, timed."""

import subprocess
import sys
import time

Figure = tuple[str, str, str, str]  # What, ours, its baseline, and the target.


def seconds(*arguments: object, status: int = 0) -> float:
    began = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode != status:
        raise RuntimeError(f"{arguments} ended with {result.returncode}:\n{result.stderr[-2000:]}")
    return time.perf_counter() - began


def harness(*arguments: object, status: int = 0, best_of: int = 1) -> float:
    return min(seconds("-m", "harness", *arguments, status=status) for _ in range(best_of))
