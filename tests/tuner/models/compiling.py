"""Compiles a network with untuned configs of the real families, and compares it with ONNX Runtime."""

from tuner.kernels.compiler import compile_kernel
from tuner.kernels.space import KernelSpace
from tuner.models.check import Check
from tuner.models.compile.linking import Kernel
from tuner.models.onnx.samples import random_sample


def any_kernels(network, device, folder):
    kernels = {}
    for place, workload in enumerate(network.workloads):
        space = KernelSpace(workload, device)
        config = next(iter(space.sample()))
        compile_kernel(space.kernel(config), generic=False, path=folder / f"{place}.so")
        plan = space.plan(config)
        kernels[workload] = Kernel(folder / f"{place}.so", plan.workspace_bytes, space.kernel(config).packed_bytes)
    return kernels


def worst_error(model, network, seed=0):
    example = Check(network, [random_sample(network.simplified, seed)]).examples[0]
    return max(example.errors(model.run(example.inputs)).values())
