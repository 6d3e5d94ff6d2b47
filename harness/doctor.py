"""Says what this machine can measure, and how to mend what it cannot."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import pynvml

from harness.cache import library_versions
from harness.errors import BadInput
from harness.files import LOCAL_RESULTS
from harness.measure.machine import Device, Machine, cpu, survey
from harness.measure.nvml import Card
from harness.process import isolate
from harness.store.folder import require_writable
from harness.trial.presets import Presets

Finding = tuple[Literal["ok", "no"], str, str]  # The verdict, its subject, and the facts or the remedy.


def examine(presets: Presets) -> Iterator[Finding]:
    yield "ok", "libraries", ", ".join(f"{name} {version}" for name, version in library_versions().items())
    yield "ok", "device=cpu", cpu().environment.device
    machine = survey(presets)
    if not machine.cards:
        yield "no", "device=cuda", f"{machine.no_cuda.rstrip('.')}. {_cuda_remedy(machine)}"
    for index, device in enumerate(machine.cards):
        yield from _card(f"card {index}", device)
    for name in ("flash_attention_2", "flash_attention_3"):
        if problem := machine.attention.get(name, "" if machine.cards else "It needs a GPU"):
            yield "no", f"attention={name}", f"{problem}. docs/running.md says how to install it; sdpa needs nothing."
        else:
            yield "ok", f"attention={name}", "installed"
    outcome = isolate("harness.doctor:_quantise", "cuda" if machine.cards else "cpu", timeout_s=120)
    if outcome.end == "returned":
        yield "ok", "method=qlora", "bitsandbytes quantises to NF4"
    else:
        yield "no", "method=qlora", f"{outcome.value}. `python -m bitsandbytes` shows what it lacks."
    try:
        require_writable(next(folder for folder in (LOCAL_RESULTS, LOCAL_RESULTS.parent, Path()) if folder.exists()))
        yield "ok", "results_dir", f"{LOCAL_RESULTS} can be written"
    except BadInput as error:
        yield "no", "results_dir", str(error)


def _cuda_remedy(machine: Machine) -> str:
    if not machine.driver_sees:
        return "The driver shows no card: check nvidia-smi, or on a cluster ask for a GPU node."
    return (
        f"The driver sees {machine.driver_sees[0]}. Check CUDA_VISIBLE_DEVICES, and install a torch for the CUDA "
        "version that nvidia-smi names: make install TORCH_INDEX=https://download.pytorch.org/whl/cu126"
    )


def _card(subject: str, device: Device) -> Iterator[Finding]:
    environment, card = device.environment, Card(device.uuid)
    yield "ok", subject, f"{environment.device}, driver {environment.driver}, CUDA {environment.cuda}"
    if environment.gpu is None:
        yield "no", f"{subject} MFU", "This card has no preset. Add it to gpus.yaml in your --config-dir."
    if card.used_bytes() is None:
        yield "no", f"{subject} NVML peak", "NVML does not answer, as under MIG. The allocator's peaks still work."
    if card.ask(pynvml.nvmlDeviceGetTotalEnergyConsumption) is None:
        yield "no", f"{subject} energy", "NVML has no energy counter for this card."
    if card.is_busy():
        yield "no", f"{subject} is free", "Another process uses it, which spoils rows. nvidia-smi shows which."


def _quantise(device: str) -> None:
    import bitsandbytes
    import torch

    from harness.measure.gauges import start_cuda

    if device == "cuda":
        start_cuda()
    bitsandbytes.functional.quantize_4bit(torch.randn(64, 64, device=device), quant_type="nf4")
