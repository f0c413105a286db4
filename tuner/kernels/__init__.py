"""Kernel families. Each module under `cuda` or `cpu` that defines `FAMILY` is one. Listing them loads no TVM."""

import functools
import importlib
import pkgutil

from tuner.kernels.family import Family
from tuner.ops import Ranged, Workload
from warmtune._runtime.device import Device


@functools.cache
def families(kind: str) -> dict[str, Family]:
    """The families for `cuda` or `cpu`, in the order of their names."""
    package = importlib.import_module(f"{__name__}.{kind}")
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    return dict(sorted((module.FAMILY.name, module.FAMILY) for module in modules if hasattr(module, "FAMILY")))


def family_versions(workload: Workload, device: Device) -> dict[str, int]:
    """The version of each family that serves the workload on the device, or some corner of its ranges."""
    points = list(workload.corners()) if isinstance(workload, Ranged) else [workload]
    return {
        name: family.version
        for name, family in families(device.kind).items()
        if any(family.planner_for(point, device) for point in points)
    }
