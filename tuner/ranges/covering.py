"""Gives every size of a range to a config that fits it."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from tuner.arrays import Array
from tuner.kernels import families
from tuner.kernels.space import KernelSpace
from tuner.ops.lib.ranged import Ranged, Sizes, Span
from tuner.ranges.paths import MOST_PATHS, Path, PathFinder, UntraceableError
from tuner.ranges.records import Piece
from tuner.ranges.sizes import is_within
from tuner.records import Config
from warmtune._runtime.device import Device

EXHAUSTIVE = 2**18
"""A range of up to this many points is planned at each of them. A larger one is planned at about as many."""
_MOST_BINARIES_OF_A_PIECE = 12
_SAMPLED_HEADROOM = 1.25
"""The workspace bound over the largest need that a sample of the sizes showed."""


class RangeError(Exception):
    """No working library could be made. It names the configs at fault, if leaving those out may help."""

    def __init__(self, message: str, culprits: Iterable[Config] = ()) -> None:
        super().__init__(message)
        self.culprits = set(culprits)


class Covering:
    """The pieces of a range in the order in which its library tries them, and the paths of each."""

    def __init__(self, ranged: Ranged, device: Device) -> None:
        self.ranged, self.device = ranged, device
        self.pieces: list[tuple[Sizes, Config, list[Path]]] = []
        self._exhaustive = math.prod(span.max - span.min + 1 for span in ranged.spans) <= EXHAUSTIVE
        self._open = _every_size(ranged) if self._exhaustive else _sample(ranged)

    @property
    def paths(self) -> list[Path]:
        return [path for _, _, paths in self.pieces for path in paths]

    @property
    def workspace_bytes(self) -> int:
        most = max(path.most_workspace_bytes for path in self.paths)
        return most if self._exhaustive else math.ceil(_SAMPLED_HEADROOM * most)

    def first_open(self, up_to: Sizes) -> Sizes | None:
        """One of the sizes up to these that has no config yet, or None."""
        columns = self._within(up_to)
        return tuple(map(int, self._open[:, columns[0]])) if columns.size else None

    def add(self, up_to: Sizes, config: Config) -> bool:
        """Give the config the open sizes up to these that it fits, and return whether there were any."""
        family = families(self.device.kind).get(config.family)
        if family is None or not _is_setting(config, family.knobs.items()):
            return False
        columns, room = self._within(up_to), MOST_PATHS - len(self.paths)
        finder = PathFinder(self.ranged, self.device, config, exhaustive=self._exhaustive)
        paths, binaries, stays = list[Path](), set[Hashable](), np.ones(self._open.shape[1], bool)
        try:
            for path, taken in finder.paths(self._open[:, columns]):
                paths.append(path)
                binaries.add(path.binary)
                stays[columns[taken]] = False
                if len(binaries) > _MOST_BINARIES_OF_A_PIECE or len(paths) > room:
                    return False
        except UntraceableError:
            return False
        if paths:
            self.pieces.append((up_to, config, paths))
            self._open = self._open[:, stays]
        return bool(paths)

    def stored_pieces(self) -> tuple[Piece, ...]:
        """The pieces, without those whose sizes the next one would take with the same config."""
        kept = (
            Piece(tuple(self.ranged.named(up_to).items()), config)
            for (up_to, config, _), following in itertools.zip_longest(self.pieces, self.pieces[1:])
            if not (following and following[1] == config and is_within(up_to, following[0]))
        )
        return tuple(kept)

    def boundaries(self) -> set[Sizes]:
        """The first and the last size that each binary serves in each piece."""
        found = set()
        for _, _, paths in self.pieces:
            for binary in {path.binary for path in paths}:
                ends = [end for path in paths if path.binary == binary for end in (path.first, path.last)]
                found |= {min(ends), max(ends)}
        return found

    def config_at(self, sizes: Sizes) -> Config | None:
        """The config that the library uses at these sizes."""
        space = KernelSpace(self.ranged.at(sizes), self.device)
        return next((config for up_to, config, _ in self.pieces if is_within(sizes, up_to) and config in space), None)

    def _within(self, up_to: Sizes) -> Array:
        return np.flatnonzero((self._open <= np.array(up_to)[:, None]).all(axis=0))


def cover(ranged: Ranged, device: Device, pieces: Sequence[Piece]) -> Covering:
    """Work out the paths of stored pieces."""
    covering = Covering(ranged, device)
    for piece in pieces:
        bounds = dict(piece.up_to)
        covering.add(tuple(bounds.get(name, 0) for name in ranged.range_names), piece.config)
    if (sizes := covering.first_open(ranged.most)) is not None:
        raise RangeError(f"none of its configs fits {ranged.at(sizes).label} on {device.id}")
    return covering


def _is_setting(config: Config, grid: Iterable[tuple[str, tuple[int, ...]]]) -> bool:
    """Whether a config, which may be old or imported, sets each of its family's knobs to one of its values."""
    knobs = config.knobs
    return all(knobs.pop(name, None) in values for name, values in grid) and not knobs


def _every_size(ranged: Ranged) -> Array:
    return _product([np.arange(span.min, span.max + 1) for span in ranged.spans])


def _sample(ranged: Ranged) -> Array:
    """Every combination of some sizes of each range, random sizes, and some at which two ranges are equal."""
    axes = [_some_sizes(span, round(EXHAUSTIVE ** (1 / len(ranged.spans)))) for span in ranged.spans]
    least, most = (np.array(ends)[:, None] for ends in (ranged.least, ranged.most))
    logs = np.random.default_rng(0).uniform(np.log(least), np.log(most + 1), (len(axes), EXHAUSTIVE // 2))
    equal = np.tile(np.concatenate(axes), (len(axes), 1))
    sizes = np.hstack((_product(axes), np.exp(logs).astype(np.int64), equal)).clip(least, most)
    extents = [end + 1 for end in ranged.most]
    return np.stack(np.unravel_index(np.unique(np.ravel_multi_index(tuple(sizes), extents)), extents))


def _some_sizes(span: Span, count: int) -> Array:
    """The first sizes, round ones with their neighbours, and others that are spread evenly over the doublings."""
    if span.max - span.min < count:
        return np.arange(span.min, span.max + 1)
    round_sizes = np.outer(np.arange(8, 16), 2 ** np.arange(30)).reshape(-1, 1) + np.arange(2)
    spread = np.geomspace(span.min, span.max, count // 2).astype(np.int64)
    sizes = np.concatenate((span.min + np.arange(count // 4), round_sizes.ravel(), spread, [span.max - 1, span.max]))
    return np.unique(sizes[(sizes >= span.min) & (sizes <= span.max)])


def _product(axes: list[Array]) -> Array:
    return np.stack([each.ravel() for each in np.meshgrid(*axes, indexing="ij")]).astype(np.int64)
