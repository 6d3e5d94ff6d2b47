"""The code that only a GPU can run, against stand-ins. test_gpu.py runs it for real."""

import math
import os
import time
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml
import pytest
import torch

from harness.errors import BadInput
from harness.measure import machine, nvml
from harness.measure.clock import Clock
from harness.measure.gauges import CudaGauge, is_out_of_memory, requested_bytes
from harness.measure.nvml import Card, Monitor
from harness.measure.run import Run
from harness.plan.checks import place
from harness.store.row import Row
from tests.helpers import PRESETS, job_of, stand_in_environment
from tests.stand_in_nvml import MIB, UUID, Driver

EVER = (0, math.inf)


def watch(driver, monkeypatch, *moments):
    """A monitor that has seen the driver pass through `moments`."""
    driver.install(monkeypatch)
    with Monitor(Card(UUID)) as monitor:
        for changes in moments or ({"own_bytes": 3000 * MIB}, {"own_bytes": 1000 * MIB}):
            vars(driver).update(changes)
            monitor.sample()
    return monitor


@pytest.mark.parametrize(
    ("driver", "method"),
    [
        ({}, "process"),
        ({"uuid": f"MIG-{UUID}"}, "process"),
        ({"own_pid": 4_000_001}, "card_less_baseline"),
        ({"own_pid": None}, "card_less_baseline"),
        ({"refuses": {"nvmlDeviceGetComputeRunningProcesses": pynvml.NVML_ERROR_NOT_SUPPORTED}}, "card_less_baseline"),
    ],
    ids=["bare metal", "MIG", "host's ids", "no ids", "no list"],
)
def test_a_peak_between_polls_is_found(driver, method, monkeypatch):
    monitor = watch(Driver(**driver), monkeypatch)
    assert (monitor.peak_bytes(*EVER), monitor.method, monitor.shared()) == (3000 * MIB, method, False)
    assert max(filter(None, monitor.history().device_bytes)) == 3000 * MIB


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION])
def test_what_nvml_refuses_is_null(code, monkeypatch):
    asked = ("MemoryInfo", "ComputeRunningProcesses", "TotalEnergyConsumption", "CurrentClocksEventReasons")
    monitor = watch(Driver(refuses={f"nvmlDeviceGet{name}": code for name in asked}), monkeypatch)
    assert (monitor.peak_bytes(*EVER), monitor.method, monitor.energy_j(*EVER)) == (None, None, None)


def test_another_card_is_never_taken_for_ours(monkeypatch):
    assert watch(Driver(uuid="GPU-other"), monkeypatch).peak_bytes(*EVER) is None


def test_a_neighbour_is_seen_and_not_counted(monkeypatch):
    late = watch(Driver(), monkeypatch, {"own_bytes": 900 * MIB}, {"others": {7: 5000 * MIB}}, {"others": {}})
    unlisted = watch(Driver(others={7: 5000 * MIB}, lists_others=False, own_pid=None), monkeypatch)
    same_id = watch(Driver(others={os.getpid(): 5000 * MIB}, own_pid=None), monkeypatch)
    assert [monitor.shared() for monitor in (late, unlisted, same_id)] == [True] * 3
    assert [monitor.peak_bytes(*EVER) // MIB for monitor in (late, unlisted, same_id)] == [900, 3000, 3000]


@pytest.mark.parametrize(("reason", "spoils"), [(0x1, 0), (0x4, 0), (0x8, 1), (0x20, 1), (0x40, 1), (0x84, 1)])
def test_only_some_clock_events_spoil_a_timing(reason, spoils, monkeypatch):
    assert len(watch(Driver(), monkeypatch, {"reasons": reason}, {"reasons": 0}).slowdowns(*EVER)) == spoils


def test_energy_is_the_counters_rise_over_the_measured_steps(monkeypatch):
    driver = Driver().install(monkeypatch)
    monitor = Monitor(Card(UUID))
    for second in range(10):
        driver.energy_mj = 9_000_000 + 500_000 * second
        monkeypatch.setattr(nvml, "time", SimpleNamespace(monotonic=lambda now=second: now))
        monitor.sample()
    assert monitor.energy_j(2.5, 6.5) == pytest.approx(2000)


@pytest.fixture
def cuda(monkeypatch):
    """torch.cuda's functions, answering for an H100 whose allocator has reached `cuda.peak`."""
    state = SimpleNamespace(peak=0)
    card = SimpleNamespace(uuid=UUID, name="NVIDIA H100 80GB HBM3", total_memory=81_000 * MIB, major=9, minor=0)
    answers = {
        "get_device_properties": lambda device: card,
        "synchronize": lambda device: None,
        "empty_cache": lambda: None,
        "reset_peak_memory_stats": lambda device: setattr(state, "peak", 0),
        "max_memory_allocated": lambda device: state.peak,
        "max_memory_reserved": lambda device: state.peak + 100 * MIB,
        "memory_stats": lambda device: {"num_alloc_retries": 2},
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), side_effect=answer))
    return state


def test_a_whole_row_keeps_loading_apart_from_training(cuda, monkeypatch):
    driver, job = Driver(reasons=0x20).install(monkeypatch), job_of(steps=3)
    with CudaGauge(torch.device("cuda", 0)) as gauge:
        run = Run(job, torch.device("cpu"), gauge)
        cuda.peak, driver.own_bytes = 5000 * MIB, 5600 * MIB
        run.load()
        cuda.peak, driver.own_bytes = 2000 * MIB, 2600 * MIB
        run.train()
    environment = stand_in_environment(peak_flops_per_s=1e12)
    row = Row.of(job, environment, "ok", flags=gauge.flags(run.window), **run.evidence | gauge.figures(run.window))
    assert (row.load_peak_allocated_bytes, row.load_peak_device_bytes) == (5000 * MIB, 5600 * MIB)
    assert [row.peak_allocated_bytes, row.peak_reserved_bytes, row.peak_device_bytes] == [
        n * MIB for n in (2000, 2100, 2600)
    ]
    assert (row.spoiled("speed"), row.spoiled("memory"), row.allocator_retries) == (True, False, 2)
    assert row.mfu == pytest.approx(row.tokens_per_s * row.flops_per_token / 1e12)
    assert row.energy_j is None
    assert "energy_j" in row.missing


@pytest.mark.parametrize(("neighbour_mib", "flagged"), [(0, []), (9000, ["shared_card"])])
def test_a_neighbour_that_the_driver_does_not_list_is_flagged(cuda, monkeypatch, neighbour_mib, flagged):
    driver = Driver(own_pid=None, lists_others=False).install(monkeypatch)
    with CudaGauge(torch.device("cuda", 0)) as gauge:
        gauge.loaded()
        cuda.peak, driver.own_bytes, driver.others = 2000 * MIB, 2600 * MIB, {7: neighbour_mib * MIB}
    assert [flag.name for flag in gauge.flags(None)] == flagged


def test_the_clock_reads_events_only_once_the_card_has_passed_them(monkeypatch):
    card = SimpleNamespace(queued_ms=0, done_ms=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = card.queued_ms

        def query(self):
            return self.at <= card.done_ms

        def synchronize(self):
            card.done_ms = max(card.done_ms, self.at)

        def elapsed_time(self, end):
            assert end.query()
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    clock = Clock(torch.device("cuda"))
    for phase, ms in [("forward", 100), ("backward", 200)] * 2 + [("optimizer", 50)]:
        clock.begin(phase)
        card.queued_ms += ms
    clock.end_step()
    assert clock.finished(wait=False) == []
    (lap,) = clock.finished(wait=True)
    assert lap.phase_s == {"forward": 0.2, "backward": 0.4, "optimizer": 0.05}
    assert lap.began <= time.monotonic()


@pytest.mark.parametrize(
    ("error", "size"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has"), 1536 * MIB),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), None),
        (torch.AcceleratorError("CUDA error: out of memory"), None),
    ],
)
def test_each_way_to_run_out_of_memory(error, size):
    assert is_out_of_memory(error)
    assert requested_bytes(error) == size
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


def test_the_environment_of_a_renumbered_card(cuda, monkeypatch):
    Driver().install(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,GPU-{UUID}")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True, max_split_size_mb:512")
    device = machine.card(1, PRESETS)
    facts = device.environment
    assert device.visible_as == f"GPU-{UUID}"
    assert (facts.gpu, facts.driver, facts.power_limit_w) == ("h100-80gb", "580.1", 700)
    assert facts.allocator == "max_split_size_mb:512"


def test_auto_refuses_a_card_that_torch_cannot_use(monkeypatch):
    Driver().install(monkeypatch)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(BadInput, match=r"driver sees NVIDIA H100.*CPU build.*device=cpu"):
        place(job_of(device="auto"), machine._survey(PRESETS))


@pytest.mark.parametrize(
    ("capability", "settings", "cause"),
    [(9.0, {"attention": "flash_attention_2"}, "pip install flash-attn"), (7.5, {}, "precision=fp16")],
)
def test_what_a_card_cannot_run_is_refused(capability, settings, cause):
    card = machine.Device(environment=stand_in_environment(), capability=capability)
    here = machine.Machine(cards=[card], attention={"flash_attention_2": "No module named 'flash_attn'"})
    with pytest.raises(BadInput, match=cause):
        place(job_of(device="cuda", precision="bf16", **settings), here)
