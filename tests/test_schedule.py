"""Scheduling over several cards, with stand-ins for the cards and the trials."""

import os
import threading
from types import SimpleNamespace

import pytest

from harness import process
from harness.errors import BadInput
from harness.launch import local
from harness.measure import machine, nvml
from harness.measure.machine import Device, Machine
from harness.plan.options import Options
from harness.process import Outcome
from tests.helpers import PRESETS, job_of, stand_in_environment
from tests.stand_in_nvml import UUID, Driver


def run(monkeypatch, jobs, kinds=("h100-80gb",) * 3, busy=(), together=1, **options):
    """Each trial's length, cards and company, in the order of starting. The first `together` wait for one another."""
    cards = [Device(environment=stand_in_environment(kind), uuid=str(index)) for index, kind in enumerate(kinds)]
    monkeypatch.setattr(nvml.Card, "__init__", lambda card, uuid: setattr(card, "uuid", uuid))
    monkeypatch.setattr(nvml.Card, "is_busy", lambda card: card.uuid in busy)
    started, in_use, meeting = [], set(), threading.Barrier(together, timeout=20)

    def measure(job, devices, host_trials):
        mine = {device.uuid for device in devices}
        assert not mine & in_use
        in_use.update(mine)
        started.append(entry := [job.trial.seq_len, "".join(sorted(mine))])
        if started.index(entry) < together:
            meeting.wait()
            threading.Event().wait(0.05)
        entry.append(host_trials())
        in_use.difference_update(mine)
        return [entry]

    bench = SimpleNamespace(
        machine=Machine(cards=cards), options=Options(**options), cancel=threading.Event(), run=measure
    )
    assert len(list(local.schedule(bench, jobs))) == len(jobs)
    return started


def gpu_jobs(*lengths, **settings):
    return [job_of(device="cuda", seq_len=length, **settings) for length in lengths]


def test_trials_run_side_by_side_longest_first_and_leave_a_busy_card_alone(monkeypatch):
    started = run(monkeypatch, gpu_jobs(16, 64, 32, 128), busy="1", together=2)
    assert sorted(started[:2]) == [[64, "2", 2], [128, "0", 2]]
    assert {cards for _, cards, _ in started} == {"0", "2"}


def test_serial_keeps_the_order_given(monkeypatch):
    assert run(monkeypatch, gpu_jobs(16, 64), serial=True) == [[16, "0", 1], [64, "0", 1]]


def test_ranks_get_cards_of_one_kind_and_the_host_to_themselves(monkeypatch):
    jobs = gpu_jobs(99, gpus=2) + gpu_jobs(16)
    assert run(monkeypatch, jobs, kinds=("l4", "h200", "h200")) == [[16, "0", 1], [99, "12", 1]]


def test_with_every_card_busy_the_sweep_is_refused(monkeypatch):
    with pytest.raises(BadInput, match="use_busy_cards=true"):
        run(monkeypatch, gpu_jobs(16), busy="012")
    assert run(monkeypatch, gpu_jobs(16), busy="01", use_busy_cards=True) == [[16, "2", 1]]


def test_each_mig_slice_is_surveyed_by_itself(monkeypatch):
    def look(function, presets, timeout_s, environment):
        card = Device(environment=stand_in_environment(), visible_as=environment["CUDA_VISIBLE_DEVICES"])
        return Outcome("returned", Machine(cards=[card]))

    monkeypatch.setattr(machine, "isolate", look)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a, MIG-b")
    assert [card.visible_as for card in machine.survey(PRESETS).cards] == ["MIG-a", "MIG-b"]


def test_near_cores_and_links(monkeypatch):
    Driver().install(monkeypatch)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    assert nvml.Card(UUID).near_cores() == {2, 3, 64}
    assert nvml.interconnect([UUID, UUID]) == "nvlink"
    assert nvml.interconnect([UUID, "unknown"]) is None


def test_a_kill_counts_as_the_hosts_memory_only_if_the_kernel_says_so():
    now = process.host_oom_kills()
    assert [process.cause_of_death(code, before)[1] for code, before in [(-9, now - 1), (-9, now), (-11, now - 1)]] == [
        True,
        False,
        False,
    ]
