"""Hosts that this one is not: a stand-in for the CUDA driver and NVRTC, for NVML, and for the kernel's files."""

import sys
from types import SimpleNamespace

import pytest

from service.worker import launch
from tuner.execution.measuring import nvml
from warmtune._runtime import detect

bindings = pytest.importorskip("cuda.bindings.driver")
OK = bindings.CUresult.CUDA_SUCCESS


@pytest.fixture(autouse=True)
def forgetful():
    caches = detect._gpus, detect._cpu
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def install(monkeypatch, *, gpus=(90,), driver=13000, start=OK, nvrtc=(13, 0), extra=True):
    """A `driver` or `nvrtc` of None is not installed."""

    def loaded(name, library, answer):
        if library is None:
            raise RuntimeError(f'Failure finding "{name}":\n  listdir("lib"):\n    nothing')
        return answer

    def attribute(which, ordinal):
        major, minor = divmod(gpus[ordinal], 10)
        known = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor, "MULTIPROCESSOR_COUNT": 40}
        return OK, known.get(which.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)

    stand_in = SimpleNamespace(
        driver=SimpleNamespace(
            CUresult=bindings.CUresult,
            CUdevice_attribute=bindings.CUdevice_attribute,
            cuInit=lambda _: loaded("libcuda.so", driver, (start,)),
            cuDriverGetVersion=lambda: loaded("libcuda.so", driver, (OK, driver)),
            cuDeviceGetCount=lambda: (OK, len(gpus)),
            cuDeviceGet=lambda ordinal: (OK, ordinal),
            cuDeviceGetAttribute=attribute,
            cuDeviceGetName=lambda length, ordinal: (OK, f"Card {ordinal}\0".encode().ljust(length)),
            cuDeviceTotalMem=lambda _: (OK, 16 << 30),
        ),
        nvrtc=SimpleNamespace(nvrtcVersion=lambda: (0, *loaded("libnvrtc.so", nvrtc, nvrtc))),
    )
    monkeypatch.setitem(sys.modules, "cuda.bindings", stand_in if extra else None)


def test_gpus_come_before_the_cpu_and_one_too_old_leaves_the_others_their_numbers(monkeypatch):
    install(monkeypatch, gpus=(70, 75, 120))
    *gpus, cpu = detect.local_devices()
    found = [(local.device.id, local.ordinal) for local in gpus]
    assert found == [("cuda-card-1-sm-75-x40", 1), ("cuda-card-2-sm-120-x40", 2)]
    assert gpus[0].device.toolchain == f"{cpu.device.toolchain}, nvrtc 13.0"
    assert detect.gpu_problem() == "Card 0 is sm_70, and CUDA 13 needs sm_75 or later"


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({"extra": False}, "pip install 'warmtune[cuda]'"),
        ({"nvrtc": None}, "NVRTC 13 is not installed: pip install 'warmtune[cuda]'"),
        ({"nvrtc": (12, 8)}, "NVRTC 13 is not installed: pip install 'warmtune[cuda]'"),
        ({"driver": None}, "driver is not installed"),
        ({"driver": 12040}, "driver is for CUDA 12.4"),
        ({"start": bindings.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"gpus": (61,)}, "is sm_61"),
    ],
)
def test_a_gpu_that_cannot_be_used_leaves_the_cpu_and_one_line(monkeypatch, caplog, tmp_path, host, cause):
    install(monkeypatch, **host)
    caplog.set_level("WARNING", "warmtune")
    monkeypatch.setattr(launch, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [local.device.kind for local in launch.choose_devices([])] == ["cpu"]
    (warning,) = caplog.records
    assert warning.exc_info is None and "\n" not in warning.getMessage()
    assert cause in detect.gpu_problem() and "\n" not in detect.gpu_problem()


@pytest.mark.parametrize("host", [{}, {"start": bindings.CUresult.CUDA_ERROR_NO_DEVICE}], ids=["usable", "hidden"])
def test_nothing_is_wrong_with_a_usable_gpu_or_with_none_in_sight(monkeypatch, host):
    install(monkeypatch, **host)
    assert detect.gpu_problem() is None
    assert len(detect.local_devices()) == (1 if host else 2)


def show_files(monkeypatch, files):
    monkeypatch.setattr(detect, "_read", lambda path: files.get(str(path), ""))
    monkeypatch.setattr(detect, "_affinity", lambda: set(range(64)))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000", "memory.max": "1000000"}, 3),
        ({"cpu.max": "max 100000", "memory.max": "1000000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000", "memory/memory.limit_in_bytes": "1000000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": "1000000"}, 64),
    ],
)
def test_a_containers_limits_count_under_either_version_of_cgroups(monkeypatch, files, cores):
    files = {"cpu/cpu.cfs_period_us": "100000", **files}
    show_files(monkeypatch, {f"/sys/fs/cgroup/{name}": text for name, text in files.items()})
    cpu = detect.local_devices()[-1].device
    assert (detect.usable_cores(), cpu.cores, cpu.memory_bytes) == (cores, cores, 1000000)


def test_arm_processors_that_give_no_name_are_told_apart(monkeypatch):
    monkeypatch.setattr(detect.platform, "machine", lambda: "aarch64")
    ids = []
    for part in ("0xd0c", "0xd40"):
        show_files(monkeypatch, {"/proc/cpuinfo": f"processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {part}"})
        detect._cpu.cache_clear()
        ids.append(detect.local_devices()[-1].device.id)
    assert ids == ["cpu-aarch64-0x41-0xd0c-neon-x64", "cpu-aarch64-0x41-0xd40-neon-x64"]


@pytest.mark.parametrize(
    ("reasons", "processes", "state"),
    [
        (0x04, 2, (False, False)),
        (0x20, 3, (True, True)),
        (0x20, None, (True, False)),
        (None, 3, (False, True)),
        (None, None, (False, False)),
    ],
)
def test_nvml_is_heard_on_whichever_questions_it_answers(monkeypatch, reasons, processes, state):
    """Under MIG it refuses the list of processes, and some virtual GPUs have no clocks to report."""
    library = pytest.importorskip("pynvml")

    def answer(value):
        if value is None:
            raise library.NVMLError(library.NVML_ERROR_NOT_SUPPORTED)
        return value

    monkeypatch.setattr(library, "nvmlInit", lambda: None)
    monkeypatch.setattr(library, "nvmlDeviceGetHandleByPciBusId", {"0000:3B:00.0": "handle"}.__getitem__)
    monkeypatch.setattr(library, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda _: answer(reasons))
    monkeypatch.setattr(library, "nvmlDeviceGetComputeRunningProcesses", lambda _: [object()] * answer(processes))
    assert nvml.Watch("0000:3B:00.0").state() == state
    assert nvml.Watch("0000:00:00.0").state() == (False, False)
