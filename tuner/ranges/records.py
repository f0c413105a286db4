"""What is stored of a range's winner. Its library can be built again from this alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tuner.records import Config

FAMILY = "range"
NamedSizes = tuple[tuple[str, int], ...]


class Piece(NamedTuple):
    """A config, for the sizes up to these that it fits and that no earlier piece has taken."""

    up_to: NamedSizes
    config: Config


class Timing(NamedTuple):
    """The library's latency at one of the sizes at which it was checked."""

    sizes: NamedSizes
    latency_us: float


@dataclass(frozen=True)
class RangeConfig(Config):
    """The config of a range's schedule. It has no knobs of its own."""

    pieces: tuple[Piece, ...]
    timings: tuple[Timing, ...]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        pieces = (
            Piece(tuple(each["up_to"].items()), Config.of(each["family"], each["knobs"])) for each in fields["pieces"]
        )
        timings = (Timing(tuple(each["sizes"].items()), each["latency_us"]) for each in fields["timings"])
        return cls(FAMILY, (), tuple(pieces), tuple(timings))

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "pieces": [{"up_to": dict(piece.up_to), **piece.config.to_json()} for piece in self.pieces],
            "timings": [{"sizes": dict(each.sizes), "latency_us": each.latency_us} for each in self.timings],
        }


def config_from_json(fields: Mapping[str, Any]) -> Config:
    """Read what `to_json` gave for a config of either kind."""
    return RangeConfig.from_json(fields) if fields.get("pieces") else Config.of(fields["family"], fields["knobs"])
