"""The bodies of the requests about studies."""

import functools
from typing import Annotated, Self

from pydantic import Field, model_validator

from history_db.studies.fields import MAX_TRIALS, Grid, Name, Outcome, Settings, Strict
from tuner.records import StrategyName
from tuner.studies.knobs import MAX_CONFIGS, Knobs
from tuner.studies.space import Subject

MAX_ASKED = 1000


class StudyRequest(Strict):
    kernel: Name = Field(description="Studies of one kernel learn from each other.", examples=["blur"])
    version: Name = Field(description="Change it whenever the kernel's timings may have changed.", examples=["1"])
    device: Name = Field(examples=["NVIDIA H100"])
    shape: Settings = Field(examples=[{"width": 1920, "height": 1080}])
    configs: Annotated[list[Settings], Field(min_length=1, max_length=MAX_CONFIGS, fail_fast=True)] | None = None
    space: Grid | None = Field(default=None, examples=[{"tile": [16, 32, 64], "unroll": [False, True]}])
    strategy: StrategyName = "xgboost"
    history: bool = Field(default=True, description="With false, it is neither seeded nor answered from the store.")
    max_trials: int = Field(default=512, ge=1, le=MAX_TRIALS, strict=True)

    @model_validator(mode="after")
    def _check_knobs(self) -> Self:
        if (self.configs is None) == (self.space is None):
            raise ValueError("give either `configs` or `space`")
        self.knobs  # noqa: B018 (it refuses a space that is over the limits)
        return self

    @functools.cached_property
    def knobs(self) -> Knobs:
        return Knobs.of_configs(self.configs) if self.configs else Knobs.of_space(self.space or {})

    @property
    def subject(self) -> Subject:
        return Subject(self.version, self.device, self.shape)


class AskRequest(Strict):
    count: int = Field(default=1, ge=1, le=MAX_ASKED, strict=True, description="The most configs to give.")


class TellRequest(Strict):
    trials: list[Outcome] = Field(max_length=MAX_TRIALS, fail_fast=True)
