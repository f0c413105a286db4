"""The bodies of requests, and their limits. Requests are data, and nothing in them is ever run."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

from history_db.workloads import BoundedWorkload
from tuner.ops import OPERATORS
from tuner.ops.lib.fields import Number
from tuner.records import Budget, StrategyName

MAX_BATCH = 1000
MAX_FIELDS = 100
MAX_LAYERS = 1000
MAX_PRIORITY = 100
MAX_SEED = 2**53
MAX_TRIALS = 1_000_000
MAX_SECONDS = 7 * 86400
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"

DeviceChoice = Annotated[
    str, Field(max_length=200, pattern=NAME_PATTERN, description="`auto`, `cuda`, `cpu`, or an id from `/v1/devices`.")
]
Priority = Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Higher goes first."), Number]
if TYPE_CHECKING:
    Op = str
else:
    Op = Literal[*OPERATORS]


class Request(BaseModel):
    """The base of every request body.

    pydantic builds an error for every bad value, which can take a thousand times the body's size. So each object's
    size is checked first, and a list in a subclass needs `fail_fast`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _check_size(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
            raise ValueError(f"it is over the limit of {MAX_FIELDS} fields")
        return fields


class BudgetRequest(Request):
    max_trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), Number] = Budget.max_trials
    max_seconds: Annotated[float, Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False), Number] = Budget.max_seconds


class WorkloadRequest(Request):
    workload: BoundedWorkload = Field(examples=[{"op": "matmul", "m": 512, "n": 3072, "k": 768, "dtype": "float16"}])
    device: DeviceChoice = "auto"


class LookupRequest(WorkloadRequest):
    schedule: str | None = Field(
        default=None,
        pattern=r"^[A-Za-z0-9_-]{1,64}$",
        description="Give this schedule of the workload, whatever has won since.",
    )


class LookupsRequest(Request):
    workloads: list[BoundedWorkload] = Field(max_length=MAX_BATCH, fail_fast=True)
    device: DeviceChoice = "auto"


class SearchOptions(Request):
    strategy: StrategyName = "xgboost"
    history: StrictBool = Field(default=True, description="False searches from nothing, as a control.")
    budget: BudgetRequest = BudgetRequest()
    seed: Annotated[int, Field(ge=0, le=MAX_SEED), Number] = 0
    force: StrictBool = Field(default=False, description="Search even if the store has the answer.")
    compare: StrictBool = Field(default=False, description="Afterwards run a control, to measure the time saved.")
    priority: Priority = 0


class JobRequest(SearchOptions, WorkloadRequest):
    pass


class JobsRequest(SearchOptions, LookupsRequest):
    def each(self) -> list[JobRequest]:
        """Return a request for each workload."""
        shared = {name: value for name, value in self if name != "workloads"}
        return [JobRequest.model_construct(workload=workload, **shared) for workload in self.workloads]


class Selection(Request):
    """The filters of a request that acts on many stored workloads."""

    device: DeviceChoice | None = Field(default=None, description="As in a list's filter. The default is all devices.")
    op: Op | None = None


class TuneWantedRequest(Selection):
    limit: Annotated[int, Field(ge=1, le=MAX_BATCH), Number] = Field(default=100, description="The most jobs to add.")
    budget: BudgetRequest = BudgetRequest()
    priority: Priority = 0


class RetuneRequest(Selection):
    limit: Annotated[int, Field(ge=1, le=MAX_BATCH), Number] = Field(
        default=MAX_BATCH, description="The most jobs to add."
    )
    budget: BudgetRequest = BudgetRequest()
    priority: Priority = -MAX_PRIORITY
    dry_run: StrictBool = Field(default=False, description="Only list what is stale.")


class PruneRequest(Selection):
    older_than_days: Annotated[float, Field(ge=0, le=100_000, allow_inf_nan=False), Number] = Field(
        default=30, description="Anything newer is left alone."
    )
    keep_trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), Number] = Field(
        default=32,
        description="How many old trials stay as seeds, for each workload, device and toolchain, and each study.",
    )
    dry_run: StrictBool = Field(default=False, description="Only count what would be dropped.")
    cursor: str | None = Field(default=None, pattern=r"^s?[0-9]{1,18}$", description="The `next` of the answer before.")


class LayerRequest(Request):
    workload: BoundedWorkload
    count: Annotated[int, Field(ge=1, le=1_000_000), Number] = 1


class ModelBudget(Request):
    max_trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), Number] | None = Field(
        default=None, description="For all the layers together. The default is 512 for each distinct workload."
    )
    max_seconds: Annotated[float, Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False), Number] = Budget.max_seconds


class ModelRequest(Request):
    name: str = Field(default="model", min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")
    layers: list[LayerRequest] = Field(min_length=1, max_length=MAX_LAYERS, fail_fast=True)
    device: DeviceChoice = "auto"
    budget: ModelBudget = ModelBudget()
