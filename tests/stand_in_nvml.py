"""A driver for pynvml's real signatures, structures and errors."""

import ctypes
import os
from dataclasses import dataclass, field
from unittest.mock import create_autospec

import pynvml

MIB = 2**20
REAL = dict(vars(pynvml))
UUID = "0b1c5d7e-0000-4000-8000-00000000abcd"


@dataclass
class Driver:
    uuid: str = f"GPU-{UUID}"
    own_bytes: int = 0
    others: dict[int, int] = field(default_factory=dict)
    own_pid: int | None = field(default_factory=os.getpid)  # As the driver lists it.
    lists_others: bool = True
    reasons: int = 0
    energy_mj: int = 0
    refuses: dict[str, int] = field(default_factory=dict)

    def install(self, monkeypatch):
        answers = {
            "nvmlInit": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580.1",
            "nvmlDeviceGetCount": lambda: 1,
            "nvmlDeviceGetHandleByIndex": lambda index: self,
            "nvmlDeviceGetHandleByUUID": self._handle,
            "nvmlDeviceGetName": lambda handle: "NVIDIA H100 80GB HBM3",
            "nvmlDeviceGetMemoryInfo": self._memory,
            "nvmlDeviceGetComputeRunningProcesses": self._processes,
            "nvmlDeviceGetEnforcedPowerLimit": lambda handle: 700_000,
            "nvmlDeviceGetPowerUsage": lambda handle: 500_000,
            "nvmlDeviceGetTotalEnergyConsumption": lambda handle: self.energy_mj,
            "nvmlDeviceGetCpuAffinity": lambda handle, words: (ctypes.c_ulonglong * words)(0b1100, 1),
            "nvmlDeviceGetP2PStatus": lambda one, other, index: pynvml.NVML_P2P_STATUS_OK,
            "nvmlDeviceGetClockInfo": lambda handle, kind: 1980,
            "nvmlDeviceGetTemperature": lambda handle, sensor: 60,
            "nvmlDeviceGetCurrentClocksEventReasons": lambda handle: self.reasons,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, create_autospec(REAL[name], side_effect=self._if(name, answer)))
        return self

    def _if(self, name, answer):
        def allowed(*arguments):
            if name in self.refuses:
                raise pynvml.NVMLError(self.refuses[name])
            return answer(*arguments)

        return allowed

    def _handle(self, uuid):
        if uuid != self.uuid:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return self

    def _memory(self, handle, version=None):
        used = 8 * MIB + self.own_bytes + sum(self.others.values())
        if version == pynvml.nvmlMemory_v2:
            return pynvml.c_nvmlMemory_v2_t(used=used, reserved=904 * MIB)
        return pynvml.c_nvmlMemory_t(used=used + 904 * MIB)

    def _processes(self, handle):
        listed = list(self.others.items()) if self.lists_others else []
        listed += [(self.own_pid, self.own_bytes)] if self.own_bytes and self.own_pid else []
        structures = [pynvml.c_nvmlProcessInfo_v3_t(pid=pid, usedGpuMemory=size) for pid, size in listed]
        return [pynvml.nvmlStructToFriendlyObject(structure) for structure in structures]
