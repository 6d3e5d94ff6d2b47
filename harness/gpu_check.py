"""Everything that needs a real card, in one command that needs no network and keeps to its time."""

import contextlib
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from harness.files import SHIPPED
from harness.secrets import redact
from harness.store.folder import read_rows

GPU_TESTS = SHIPPED / "tests" / "test_gpu.py"
LIMIT_S = 460  # With the archive, under eight minutes.
TESTS_S = 170
VALIDATE_S = 60


def gpu_check(archive: Path, overrides: list[str], limit_s: float = LIMIT_S) -> bool:
    """Leave the rows and a log in `archive`, whatever happens, and say whether every part passed."""
    deadline = time.monotonic() + limit_s
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:gz") as tar:
        rows, log = Path(scratch, "rows"), Path(scratch, "gpu-check.log")
        rows.mkdir()

        def part(*arguments: object, most_s: float = limit_s) -> bool:
            return _run([str(argument) for argument in arguments], log, min(most_s, deadline - time.monotonic()))

        try:
            passed = [part("harness", "doctor")]
            if GPU_TESTS.exists():
                passed += [part("pytest", "-p", "no:cacheprovider", GPU_TESTS, most_s=TESTS_S)]
            budget_s = max(deadline - time.monotonic() - VALIDATE_S, 1)
            part("harness", "+sweep=gpu_check", f"results_dir={rows}", f"budget_s={budget_s}", *overrides)
            statuses = {row.status for row in read_rows(rows)}  # The sweep may well outlast its budget.
            passed += ["ok" in statuses and statuses <= {"ok", "oom"}]
            passed += [part("harness", "validate", rows)]
        finally:
            tar.add(scratch, arcname="gpu-check")
    return all(passed)


def _run(arguments: list[str], log: Path, timeout_s: float) -> bool:
    heading = redact(f"$ python -m {' '.join(arguments)}")
    print(heading, flush=True)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=output, stderr=subprocess.STDOUT)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(timeout_s, 0))
        finally:
            process.kill()  # Its workers end with it.
            status = process.wait()
            output.seek(0)
            text = redact(f"{output.read()}[{'out of time' if status == -signal.SIGKILL else f'exit {status}'}]\n")
            print(text, flush=True)
            with log.open("a") as file:
                file.write(f"{heading}\n{text}\n")
    return status == os.EX_OK
