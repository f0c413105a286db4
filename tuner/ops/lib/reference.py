"""Random inputs for any workload, the right outputs for them, and whether a kernel's outputs are close enough."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tuner.arrays import Array
from tuner.ops.lib.sampling import Answers, Block, Sampler
from tuner.ops.lib.workload import Workload

_LONGEST_BLOCK = 16381


def random_inputs(workload: Workload, seed: int | None = None) -> list[Array]:
    """Whole inputs, in the operator's order."""
    rng = np.random.default_rng(seed)
    return [each.draw(each.dtype, each.size, rng).reshape(each.shape) for each in workload.inputs]


def expected(workload: Workload, inputs: Sequence[Array]) -> list[Array]:
    """Every output, whole and in float64. It suits small workloads only."""
    outputs = []
    for tensor, answers in zip(workload.outputs, _answers(workload, inputs, Sampler()), strict=True):
        whole = np.empty(tensor.size)
        whole[answers.indices] = answers.values
        outputs.append(whole.reshape(tensor.shape))
    return outputs


def mismatch(workload: Workload, inputs: Sequence[Array], *outputs: Array) -> str | None:
    """Check every element of small outputs. It gives what is wrong, or None if all are right."""
    answers = _answers(workload, inputs, Sampler())
    found = [output.reshape(-1)[each.indices] for output, each in zip(outputs, answers, strict=True)]
    return first_mismatch(workload, answers, found)


def first_mismatch(workload: Workload, answers: Sequence[Answers], found: Sequence[Array]) -> str | None:
    """What is wrong with the values found at the answers' places. It names the output where there are several."""
    for tensor, right, values in zip(workload.outputs, answers, found, strict=True):
        if problem := right.mismatch(values):
            return problem if len(answers) == 1 else f"{tensor.name}: {problem}"
    return None


def sampled_case(
    workload: Workload, seed: int | None = None, *, thorough: bool = False
) -> tuple[list[Array], Sequence[Answers]]:
    """A block of values for each input, and the answers for a random sample of each output."""
    rng = np.random.default_rng(seed)
    blocks = [
        each.draw(each.dtype, min(each.size, period) if each.draw.repeats else each.size, rng)
        for each, period in zip(workload.inputs, _periods(), strict=False)
    ]
    return blocks, _answers(workload, blocks, Sampler(rng, thorough))


def _periods() -> Iterator[int]:
    """The lengths of the inputs' blocks. They are distinct primes, so that no stride or tile lines up with them."""
    return (n for n in range(_LONGEST_BLOCK, 2, -2) if all(n % d for d in range(3, math.isqrt(n) + 1, 2)))


def _answers(workload: Workload, inputs: Sequence[Array], sampler: Sampler) -> Sequence[Answers]:
    blocks = {each.name: Block(values) for each, values in zip(workload.inputs, inputs, strict=True)}
    return workload.reference(blocks, sampler)
