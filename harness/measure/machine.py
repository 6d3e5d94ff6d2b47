"""What this machine can measure on."""

import contextlib
import functools
import os
import platform
import re
from pathlib import Path

from pydantic import BaseModel

from harness.cache import library_versions
from harness.errors import first_line
from harness.measure import nvml
from harness.process import SpoiledFork, isolate
from harness.store.row import Environment
from harness.trial.allocator import other_allocator_settings
from harness.trial.presets import Presets


class Device(BaseModel, frozen=True):
    environment: Environment
    visible_as: str = ""  # Its entry in CUDA_VISIBLE_DEVICES.
    uuid: str = ""
    capability: float = 0


class Machine(BaseModel, frozen=True):
    cards: list[Device] = []  # Those that torch can use.
    no_cuda: str = ""  # Why there are none.
    driver_sees: list[str] = []
    attention: dict[str, str] = {}  # What is wrong with each kernel that cannot be used.


@functools.cache
def cpu() -> Device:
    name = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return Device(environment=Environment(device=f"CPU ({name})", **_software()))


def survey(presets: Presets) -> Machine:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    # A process may see only one MIG slice, so each is looked at by itself.
    views = [{"CUDA_VISIBLE_DEVICES": entry.strip()} for entry in visible.split(",")] if "MIG-" in visible else [{}]
    outcomes = [isolate("harness.measure.machine:_survey", presets, timeout_s=300, environment=view) for view in views]
    if failed := next((outcome for outcome in outcomes if outcome.end != "returned"), None):
        return Machine(no_cuda=failed.value, driver_sees=nvml.card_names())
    machine: Machine = outcomes[0].value
    return machine.model_copy(update={"cards": [card for outcome in outcomes for card in outcome.value.cards]})


def _software() -> dict[str, object]:
    return {"libraries": library_versions(), "python": platform.python_version()}


def _survey(presets: Presets) -> Machine:
    import torch

    from harness.measure.gauges import start_cuda

    seen = nvml.card_names()
    if not torch.backends.cuda.is_built():
        return Machine(no_cuda=f"torch {torch.__version__} is a CPU build", driver_sees=seen)
    try:
        start_cuda()
    except SpoiledFork as error:
        if seen:
            raise
        return Machine(no_cuda=first_line(error))
    cards = [card(index, presets) for index in range(torch.cuda.device_count())]
    modules = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}
    problems = {name: problem for name, module in modules.items() if (problem := _import_problem(module))}
    return Machine(cards=cards, driver_sees=seen, attention=problems)


def card(index: int, presets: Presets) -> Device:
    import torch

    properties = torch.cuda.get_device_properties(index)
    found, preset = nvml.Card(str(properties.uuid)), presets.card_called(properties.name)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = Environment(
        device=properties.name,
        gpu=preset,
        allocator=other_allocator_settings(),
        cuda=torch.version.cuda,
        driver=found.driver(),
        capacity_bytes=properties.total_memory,
        power_limit_w=found.power_limit_w(),
        peak_flops_per_s=presets.cards[preset].tflops * 1e12 if preset else None,
        **_software(),
    )
    return Device(
        environment=environment,
        visible_as=visible.split(",")[index].strip() if visible else str(index),
        uuid=str(properties.uuid),
        capability=properties.major + properties.minor / 10,
    )


def _import_problem(module: str) -> str | None:
    try:
        __import__(module)
    except Exception as error:  # A build for another torch fails in many ways.
        return first_line(error)
    return None
