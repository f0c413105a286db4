"""The bodies of requests, and their limits. Requests are data, and nothing in them is ever run."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from tuner.ops import WorkloadField
from tuner.ops.lib.fields import Number
from tuner.records import Budget, StrategyName

MAX_PRIORITY = 100
MAX_TRIALS = 1_000_000
MAX_SECONDS = 7 * 86400
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"

DeviceChoice = Annotated[
    str, Field(max_length=200, pattern=NAME_PATTERN, description="`auto`, `cuda`, `cpu`, or an id from `/v1/devices`.")
]


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class BudgetRequest(Request):
    max_trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), Number] = Budget.max_trials
    max_seconds: Annotated[float, Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False), Number] = Budget.max_seconds


class LookupRequest(Request):
    workload: WorkloadField = Field(examples=[{"op": "matmul", "m": 512, "n": 3072, "k": 768, "dtype": "float16"}])
    device: DeviceChoice = "auto"


class JobRequest(LookupRequest):
    strategy: StrategyName = "xgboost"
    history: StrictBool = Field(default=True, description="False searches from nothing, as a control.")
    budget: BudgetRequest = BudgetRequest()
    seed: Annotated[int, Field(ge=0, le=2**53), Number] = 0
    force: StrictBool = Field(default=False, description="Search even if the store has the answer.")
    compare: StrictBool = Field(default=False, description="Afterwards run a control, to measure the time saved.")
    priority: Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY), Number] = Field(
        default=0, description="Higher goes first."
    )
