"""The operators. Each module here declares one, with pydantic and NumPy alone, and names it `OPERATOR`.

An operator is a subclass of `Workload`, and a workload is an instance of it. The request schema, the filters, the file
readers and the dashboard's form all derive from the modules that are found here.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Annotated, Any, Union

from pydantic import BeforeValidator, Discriminator, TypeAdapter

from tuner.ops.lib.fields import lower_case
from tuner.ops.lib.workload import Workload

__all__ = ["OPERATORS", "Workload", "WorkloadField", "parse_workload"]

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
_CLASSES: list[type[Workload]] = [module.OPERATOR for module in _MODULES if hasattr(module, "OPERATOR")]

OPERATORS = {name: operator for operator in _CLASSES for name in operator.names()}
"""The class for each value of a request's `op`."""


def _with_lower_case_op(value: Any) -> Any:
    return {**value, "op": lower_case(value["op"])} if isinstance(value, dict) and "op" in value else value


if TYPE_CHECKING:
    WorkloadField = Workload
else:
    WorkloadField = Annotated[Union[*_CLASSES], Discriminator("op"), BeforeValidator(_with_lower_case_op)]
    """Any workload, as a field of a pydantic model. In an error's location, the `op` precedes the field's name."""

_ADAPTER: TypeAdapter[Workload] = TypeAdapter(WorkloadField)


def parse_workload(fields: object) -> Workload:
    """The canonical workload for a decoded JSON object. Raises `pydantic.ValidationError`."""
    return _ADAPTER.validate_python(fields)
