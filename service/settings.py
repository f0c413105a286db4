"""Settings, each read from a `WARMTUNE_*` variable."""

import tempfile
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from service.problems import ProblemError, invalid

PREFIX_PATTERN = r"^(/[A-Za-z0-9_~-][A-Za-z0-9_.~-]*)*/?$"


def _user_data_folder() -> Path:
    from platformdirs import user_data_path

    return user_data_path("warmtune")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="WARMTUNE_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default_factory=_user_data_folder)
    database_url: str | None = Field(default=None, repr=False)
    starter_history: bool = True
    precompile: bool = True
    jobs_per_gpu: int = Field(default=4, ge=1, le=64)
    jobs_per_cpu: int = Field(default=1, ge=1, le=64)
    compilers: int | None = Field(default=None, ge=1, le=256)
    max_queued_jobs: int = Field(default=10_000, ge=1)
    worker_timeout_s: float = Field(default=30.0, ge=1, le=3600)
    heartbeat_file: Path | None = None
    allowed_hosts: str = ""
    path_prefix: str = Field(default="", pattern=PREFIX_PATTERN)
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    def slots(self, kind: str) -> int:
        """Return how many jobs one device of this kind runs at once."""
        return self.jobs_per_gpu if kind == "cuda" else self.jobs_per_cpu

    def unobtrusive(self) -> Self:
        """Return the settings for a service inside a program. By default it logs little and idles quietly."""
        return self.model_copy(
            update={"log_level": "warning", "precompile": False} | self.model_dump(exclude_unset=True)
        )

    def environment(self) -> dict[str, str]:
        """Return the variables that give a child process these same settings."""
        return {f"WARMTUNE_{name.upper()}": "" if value is None else str(value) for name, value in self}


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        raise invalid({**entry, "loc": [f"WARMTUNE_{entry['loc'][0]}".upper()]} for entry in error.errors()) from None


def prepare_home(settings: Settings) -> None:
    """Make the home folder, and find out now rather than in mid-job if it cannot be written."""
    try:
        settings.home.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=settings.home).close()
    except OSError as error:
        message = (
            f"cannot write to {settings.home}: {error.strerror}; set WARMTUNE_HOME to a folder that can be written"
        )
        raise ProblemError(503, message) from None
