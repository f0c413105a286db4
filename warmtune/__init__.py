"""The Python client of warmtune: tune a workload, then call its winner on PyTorch, CuPy or NumPy arrays.

    client = warmtune.Client()
    workload = {"op": "matmul", "m": 512, "n": 3072, "k": 768, "dtype": "float16"}
    client.wait(client.submit(workload))
    out = client.kernel(workload)(a, b)

The names in `__all__` are public. Modules and names that begin with an underscore change without notice.
"""

from warmtune._client import Client
from warmtune._errors import JobError, NotTunedError, RefusedError, UnavailableError, WarmtuneError
from warmtune._inductor import CompileReport, ReportRow, compile_report, torch_backend
from warmtune._kernel import Kernel, load
from warmtune._models import Model
from warmtune._records import Job, Match, Schedule, Stale, Wanted
from warmtune._relax import register_library, relax_pass, relax_workloads
from warmtune._studies import Best, tune
from warmtune._triton import autotune

__all__ = [
    "Best",
    "Client",
    "CompileReport",
    "Job",
    "JobError",
    "Kernel",
    "Match",
    "Model",
    "NotTunedError",
    "RefusedError",
    "ReportRow",
    "Schedule",
    "Stale",
    "UnavailableError",
    "Wanted",
    "WarmtuneError",
    "autotune",
    "compile_report",
    "load",
    "register_library",
    "relax_pass",
    "relax_workloads",
    "torch_backend",
    "tune",
]
