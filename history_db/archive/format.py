"""The records of a history file. The format is public: a change needs a new VERSION, and old ones must still be read.

A record may refer only to records before it: to a workload or a device by its `number` in this file, and to a schedule,
a job or a study by its id.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, TypeAdapter, model_validator

from history_db.savings.savings import Kind
from history_db.search.outside import MAX_CONFIGS
from history_db.studies import fields as study_fields
from history_db.studies.studies import StudyStopReason
from history_db.studies.trials import StudyTrial
from history_db.winners.schedules import Standing
from history_db.workloads import BoundedWorkload
from tuner.ops.lib.ranged import MOST_RANGES
from tuner.ranges.records import config_from_json
from tuner.records import Config, Origin, Status, StopReason, StrategyName
from tuner.studies.knobs import Knobs
from warmtune._runtime.device import Device

FORMAT = "warmtune-history"
VERSION = 3
"""Version 2 adds studies, and 3 ranges. A file gets the lowest version that holds it, for earlier releases to read."""

# The bounds are those of both databases' columns, so that a file that has been checked can always be written.
_Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
_Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]
_Text = Annotated[str, Field(max_length=4000, pattern=r"^[^\x00]*$")]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Positive = Annotated[int, Field(ge=1, lt=2**31)]
_Large = Annotated[int, Field(ge=0, le=2**53)]
_Amount = Annotated[float, Field(ge=0, le=1e12)]
_Signed = Annotated[float, Field(ge=-1e12, le=1e12)]
_Latency = Annotated[float, Field(ge=1e-6, le=1e15)]
_Time = Annotated[float, Field(ge=0, le=1e10)]
# Lists stop at their first bad item, since an error for each would take far more memory than the file.
_Ids = Annotated[list[_Id], Field(fail_fast=True)]
_Ended = Literal["succeeded", "failed", "cancelled"]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Header(_Part):
    format: str = FORMAT
    version: int = 1


class ConfigPart(_Part):
    family: _Name
    knobs: Annotated[dict[_Name, Annotated[int, Field(gt=-(2**31), lt=2**31)]], Field(max_length=64)]

    @property
    def config(self) -> Config:
        return Config.of(self.family, self.knobs)


_Sizes = Annotated[dict[_Name, _Positive], Field(min_length=1, max_length=MOST_RANGES)]


class PiecePart(ConfigPart):
    up_to: _Sizes


class TimingPart(_Part):
    sizes: _Sizes
    latency_us: _Latency


class ScheduleConfigPart(ConfigPart):
    """A range's config has pieces and timings."""

    pieces: Annotated[list[PiecePart], Field(max_length=4096, fail_fast=True)] = []
    timings: Annotated[list[TimingPart], Field(max_length=16384, fail_fast=True)] = []

    @property
    def config(self) -> Config:
        return config_from_json(self.model_dump()) if self.pieces else super().config


class DeviceRecord(_Part):
    type: Literal["device"] = "device"
    number: _Large
    kind: Literal["cuda", "cpu"]
    model: _Name
    arch: _Name
    cores: Annotated[int, Field(ge=1, le=2**20)]
    toolchain: _Name
    memory_bytes: _Large
    cache_bytes: _Large
    shared_bytes: _Large
    peak_gbps: _Amount
    peak_float32_tflops: _Amount
    peak_half_tflops: _Amount

    @model_validator(mode="after")
    def _check_arch(self) -> Self:
        known = [f"sm_{sm}" for sm in range(30, 1000)] if self.kind == "cuda" else ["avx512", "avx2", "neon", "sse"]
        if self.arch not in known:
            raise ValueError(f"{self.arch} is no architecture of a {self.kind} device")
        return self

    @property
    def device(self) -> Device:
        return Device(**self.model_dump(exclude={"type", "number"}))


class WorkloadRecord(_Part):
    type: Literal["workload"] = "workload"
    number: _Large
    workload: BoundedWorkload


class ScheduleRecord(_Part):
    type: Literal["schedule"] = "schedule"
    id: _Id
    workload: _Large
    device: _Large
    job_id: _Id | None
    config: ScheduleConfigPart
    family_version: _Count
    latency_us: _Latency
    workspace_bytes: _Large
    packed_bytes: _Large
    standing: Standing
    created_at: _Time


class SavingPart(_Part):
    kind: Kind
    saved_s: _Signed | None
    with_history_s: _Amount | None
    without_history_s: _Amount | None
    target_us: _Latency | None
    missed_by: Literal["job", "control"] | None
    basis: _Ids

    @model_validator(mode="after")
    def _check_known(self) -> Self:
        if self.kind != "unknown" and None in (self.saved_s, self.with_history_s, self.without_history_s):
            raise ValueError(f"a {self.kind} saving needs its seconds")
        return self


class JobRecord(_Part):
    type: Literal["job"] = "job"
    id: _Id
    workload: _Large
    device: _Large
    strategy: StrategyName
    history: bool
    max_trials: _Positive
    max_seconds: _Amount
    seed: _Large
    priority: Annotated[int, Field(ge=-100, le=100)]
    repeat_of: _Id | None
    control_id: _Id | None
    status: _Ended
    attempts: _Count
    trials: _Count
    seeded: bool
    seconds: _Amount
    fastest_us: _Latency | None
    schedule: _Id | None
    stop_reason: Literal[StopReason, "reused"] | None
    error: _Text | None
    phases_s: dict[_Name, _Signed] | None
    curve: Annotated[list[tuple[_Amount, _Latency]], Field(fail_fast=True)]
    saving: SavingPart | None
    created_at: _Time
    started_at: _Time | None
    finished_at: _Time


class SeedRecord(_Part):
    type: Literal["seed"] = "seed"
    job: _Id
    position: _Count
    neighbour: BoundedWorkload
    neighbour_device: _Text
    distance: _Amount


class TrialRecord(_Part):
    type: Literal["trial"] = "trial"
    job: _Id
    number: _Positive
    config: ConfigPart
    family_version: _Count
    origin: Origin
    status: Status
    latency_us: _Latency | None
    elapsed_s: _Amount
    compile_s: _Amount
    measure_s: _Amount
    message: _Text
    disturbed: bool

    @model_validator(mode="after")
    def _check_latency(self) -> Self:
        if (self.status == "ok") != (self.latency_us is not None):
            raise ValueError("a trial has a latency if its status is ok, and only then")
        return self


class LayerPart(_Part):
    workload: _Large
    count: _Positive


class ModelRecord(_Part):
    type: Literal["model"] = "model"
    id: _Id
    name: _Name
    device: _Large
    max_trials: _Positive
    max_seconds: _Amount
    status: _Ended
    error: _Text | None
    layers: Annotated[list[LayerPart], Field(min_length=1, fail_fast=True)]
    jobs: _Ids
    created_at: _Time
    finished_at: _Time


class LoggedPart(_Part):
    latency_us: _Latency
    config: ConfigPart


class OutsideRecord(_Part):
    type: Literal["outside"] = "outside"
    workload: _Large
    tuner: _Name
    target: _Name
    latency_us: _Latency
    configs: Annotated[list[LoggedPart], Field(max_length=MAX_CONFIGS, fail_fast=True)]


class KnobsPart(_Part):
    values: study_fields.Grid
    rows: Annotated[list[Annotated[list[int], Field(fail_fast=True)]], Field(fail_fast=True)] | None
    """Each row has a place for each knob, in the order of the knobs' names."""

    def parsed(self) -> Knobs:
        return Knobs({name: self.values[name] for name in sorted(self.values)}, self.rows)


class StudyRecord(_Part):
    type: Literal["study"] = "study"
    id: _Id
    kernel: _Name
    version: _Name
    device_name: _Name
    shape: study_fields.Settings
    knobs: KnobsPart
    strategy: StrategyName
    history: bool
    max_trials: _Positive
    seeds: Annotated[list[study_fields.StudySeed], Field(max_length=100, fail_fast=True)]
    status: Literal["succeeded", "failed"]
    stop_reason: StudyStopReason
    trials: Annotated[int, Field(ge=1, le=study_fields.MAX_TRIALS)]
    seconds: Annotated[float, Field(ge=0, le=1e13)] | None
    best: study_fields.StudyBest | None
    created_at: _Time
    finished_at: _Time

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        knobs = self.knobs.parsed()
        if (self.status == "succeeded") != (self.best is not None):
            raise ValueError("a study has a best config if it has succeeded, and only then")
        if self.best and knobs.find(self.best.config) is None:
            raise ValueError("the best config is not one of the study's")
        return self


class StudyTrialRecord(StudyTrial):
    type: Literal["study_trial"] = "study_trial"
    study: _Id
    message: _Text


class End(_Part):
    """The last record. Without it, a file that was cut between two lines would look whole."""

    type: Literal["end"] = "end"
    records: _Large


Record = (
    DeviceRecord
    | WorkloadRecord
    | ScheduleRecord
    | JobRecord
    | SeedRecord
    | TrialRecord
    | ModelRecord
    | OutsideRecord
    | StudyRecord
    | StudyTrialRecord
)
LINE: TypeAdapter[Record | End] = TypeAdapter(Annotated[Record | End, Discriminator("type")])
KINDS = ("device", "workload", "schedule", "job", "seed", "trial", "model", "outside", "study", "study_trial")
