"""Checks a config's outputs against those of a reference config or function."""

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warmtune._triton.calls import Call
from warmtune._triton.tensors import bits, count_errors, default_tolerance, fill_randomly, find_tensors, typical_size

Tensors = dict[str, Any]


@dataclass(frozen=True)
class Check:
    """What the user said about right answers."""

    reference: Any
    outputs: Sequence[str] | None
    rtol: float | None
    atol: float | None

    def __post_init__(self) -> None:
        if not (self.reference is None or callable(self.reference) or hasattr(self.reference, "all_kwargs")):
            raise TypeError("`reference` should be a triton.Config or a function")
        if isinstance(self.outputs, str):
            raise TypeError("`outputs` should be a list of names")

    def reference_configs(self, listed: Sequence[Any]) -> Sequence[Any]:
        """Give the configs of which the first that runs is the reference. There are none if a function is."""
        if self.reference is None:
            return listed
        return [] if callable(self.reference) else [self.reference]

    def describe(self, first_config: Any) -> str:
        """Give a text that changes when the check does."""
        reference = self.reference or first_config
        if callable(reference):
            try:
                reference = inspect.getsource(reference)
            except (OSError, TypeError):
                reference = getattr(reference, "__qualname__", type(reference).__name__)
        return f"{reference} {self.outputs} {self.rtol} {self.atol}"


class Checker:
    """Runs configs on the call's own tensors, each from the same values, and can put the original values back."""

    def __init__(self, call: Call, check: Check) -> None:
        self._call, self._check = call, check
        self._tensors = find_tensors(call.named)
        self._original = {name: tensor.clone() for name, tensor in self._tensors.items()}
        self._start = dict(self._original)
        self._expected: Tensors = {}
        self._tolerances: dict[str, tuple[float, float]] = {}
        self._reference: Any = None

    def learn(self, references: Sequence[Any]) -> None:
        """Find the outputs and their right values. `references` is empty if the user gave a function."""
        if references:
            self._reference = self._first_that_runs(references)
        if not self._learn_outputs():
            # Inputs such as the zeros of a warm-up call would make every config look right.
            floats = {name: tensor for name, tensor in self._original.items() if tensor.is_floating_point()}
            self._start = self._original | {name: fill_randomly(tensor.clone()) for name, tensor in floats.items()}
            self._learn_outputs()
        if not self._expected:
            name = self._call.tuner.base_fn.__name__
            warnings.warn(f"{name} changed none of its tensors, so warmtune cannot check its configs", stacklevel=2)

    def difference(self, config: Any) -> str | None:
        """Run the config, and say how its results differ from the reference's, if they do."""
        self._load(self._start)
        with self._call.hooked(config):
            self._call.launch(config)
            source = f"those of the config ({self._reference})" if self._reference else "the reference's"
            for name, expected in self._expected.items():
                if errors := count_errors(self._tensors[name], expected, *self._tolerances[name]):
                    return f"{errors:,} of the {expected.numel():,} values of {name} differ from {source}"
            # Where the user has named the outputs, the other tensors may be scratch space.
            if self._reference and self._check.outputs is None:
                for name in self._changed(self._start) - self._expected.keys():
                    return f"it writes to {name}, unlike the config ({self._reference})"
        return None

    def rewind(self) -> None:
        """Undo whatever the last config wrote."""
        self._load(self._start)

    def restore(self) -> None:
        self._load(self._original)

    def _first_that_runs(self, configs: Sequence[Any]) -> Any:
        """If none runs, the kernel or the call is at fault, and the first config's error is raised."""
        errors = []
        for config in configs:
            try:
                with self._call.hooked(config):
                    self._call.launch(config)
            except Exception as error:
                errors.append(error)
            else:
                return config
        raise errors[0]

    def _learn_outputs(self) -> bool:
        """Set the expected outputs, and poison their starting values. Say whether any output holds more than zeros."""
        for name in self._start.keys() & self._call.tuner.reset_to_zero:
            self._start[name] = torch.zeros_like(self._start[name])
        self._expected = self._answers(self._start)
        sizes = {name: self._set_tolerance(name) for name in self._expected}
        # An output that already held the right answer did not change, so any tensor of floats may be one.
        for name, tensor in self._tensors.items():
            is_named = name in self._expected and (self._check.outputs is not None or not self._reference)
            may_be_output = name in self._expected or (self._reference and self._check.outputs is None)
            if is_named or (may_be_output and tensor.is_floating_point()):
                sizes |= self._poison(name)
        return any(sizes.values())

    def _poison(self, name: str) -> dict[str, float]:
        """Blank the places of a tensor that the reference writes without reading, so that a skipped write shows.

        Zeros are the blank for what may be an input or an index. If it is an output, give its typical size.
        """
        start = self._start[name]
        is_output = name in self._expected
        blank = torch.full_like(start, math.nan if is_output and start.is_floating_point() else 0)
        answers = self._answers(self._start | {name: blank})
        if name not in answers:
            return {}
        written = bits(answers[name]) != bits(blank)
        if start.is_floating_point():
            written &= ~answers[name].float().isnan()
        if not is_output:
            self._expected[name] = start
        size = self._set_tolerance(name)
        answers[name] = torch.where(written, bits(answers[name]), bits(self._expected[name])).view(start.dtype)
        others = self._expected.keys() & answers.keys()
        if not any(count_errors(answers[each], self._expected[each], *self._tolerances[each]) for each in others):
            self._start[name] = torch.where(written, bits(blank), bits(start)).view(start.dtype)
        return {name: size}

    def _answers(self, start: Tensors) -> Tensors:
        """Give the reference's outputs for these starting values."""
        self._load(start)
        if self._reference is None:
            with torch.no_grad():
                return self._from_function(self._check.reference(dict(self._call.named)))
        with self._call.hooked(self._reference):
            self._call.launch(self._reference)
            names = self._changed(start) if self._check.outputs is None else self._named_outputs()
            return {name: self._tensors[name].clone() for name in sorted(names)}

    def _from_function(self, answers: Any) -> Tensors:
        if not isinstance(answers, Mapping) or not answers or not answers.keys() <= self._tensors.keys():
            names = ", ".join(self._tensors)
            raise TypeError(f"`reference` should give a dict of tensors, by the names of the outputs among {names}")
        expected = {}
        for name, answer in answers.items():
            tensor = self._tensors[name]
            if answer.numel() != tensor.numel():
                raise ValueError(f"`reference` gave {name} the shape {list(answer.shape)}, not {list(tensor.shape)}")
            expected[name] = answer.to(tensor, copy=True).reshape(tensor.shape)
        return expected

    def _named_outputs(self) -> set[str]:
        return {name for name in self._tensors if name.partition("[")[0] in (self._check.outputs or ())}

    def _changed(self, start: Tensors) -> set[str]:
        return {name for name, tensor in self._tensors.items() if not torch.equal(bits(tensor), bits(start[name]))}

    def _set_tolerance(self, name: str) -> float:
        """Set an output's tolerance from its typical size, and give that size."""
        expected, check = self._expected[name], self._check
        rtol, size = default_tolerance(self._tensors), typical_size(expected)
        if expected.is_floating_point():
            rtol = max(rtol, torch.finfo(expected.dtype).eps)
        rtol = rtol if check.rtol is None else check.rtol
        self._tolerances[name] = rtol, rtol * size if check.atol is None else check.atol
        return size

    def _load(self, values: Tensors) -> None:
        """Write values into the call's tensors. Those that differ from the originals go last, in case two overlap."""
        with torch.inference_mode():
            for name in sorted(values, key=lambda name: values[name] is not self._original[name]):
                self._tensors[name].copy_(values[name])
