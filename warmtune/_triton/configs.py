"""Turns Triton's configs and a call's values into the plain values of a study, and back."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import triton

from warmtune._studies.question import Settings, identity

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_LONGEST_TEXT = 200


class Candidates:
    """The configs that one call may choose from: those `listed`, or all those of a `space`."""

    def __init__(self, listed: Sequence[Any], space: Mapping[str, Sequence[Any]] | None = None) -> None:
        self.listed, self._space = listed, space
        self._by_identity = {identity(settings_of(config)): config for config in reversed(listed)}

    def fields(self) -> dict[str, Any]:
        """Give the `configs` or the `space` of the study."""
        if self._space is None:
            return {"configs": list(map(settings_of, self.listed))}
        return {"space": {name: list(map(plain, values)) for name, values in self._space.items()}}

    def config(self, settings: Settings) -> Any:
        if self._space is None:
            return self._by_identity[identity(settings)]
        chosen = {}
        for name, values in self._space.items():
            by_identity = {identity({name: plain(value)}): value for value in values}
            chosen[name] = by_identity[identity({name: settings[name]})]
        return make_config(chosen)


def make_config(values: Mapping[str, Any]) -> Any:
    options = {name: value for name, value in values.items() if name in _OPTIONS}
    return triton.Config({name: value for name, value in values.items() if name not in _OPTIONS}, **options)


def settings_of(config: Any) -> dict[str, Any]:
    return {name: plain(value) for name, value in config.all_kwargs().items()}


def plain(value: Any) -> Any:
    """Give a number, a boolean or None as it is, and anything else as a short line of text."""
    if value is None or isinstance(value, int) or (isinstance(value, float) and abs(value) < 2**64):
        return value
    text = str(value)
    if len(text) <= _LONGEST_TEXT and text.isprintable():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
