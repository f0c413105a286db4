"""The operators. Each module here declares one, with pydantic and NumPy alone, and names it `OPERATOR`.

An operator is a subclass of `Workload`, and a workload is an instance of it. The request schema, the filters, the file
readers and the dashboard's form all derive from the modules that are found here.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Annotated, Any, Union

from pydantic import BeforeValidator, Discriminator, TypeAdapter, WrapSerializer, WrapValidator

from tuner.ops.lib import ranged
from tuner.ops.lib.fields import lower_case
from tuner.ops.lib.ranged import Ranged
from tuner.ops.lib.workload import Workload

__all__ = ["OPERATORS", "Ranged", "Workload", "WorkloadField", "parse_workload"]

_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
_CLASSES: list[type[Workload]] = [module.OPERATOR for module in _MODULES if hasattr(module, "OPERATOR")]

OPERATORS = {name: operator for operator in _CLASSES for name in operator.names()}
"""The class for each value of a request's `op`."""


def _with_lower_case_op(value: Any) -> Any:
    return {**value, "op": lower_case(value["op"])} if isinstance(value, dict) and "op" in value else value


def _dump(workload: Workload, dump_point: Any, info: Any):  # type: ignore[no-untyped-def]
    """It has no return type, since pydantic would take that for the JSON schema of every workload."""
    if isinstance(workload, Ranged):
        return workload.model_dump(mode=info.mode, exclude_defaults=info.exclude_defaults)
    return dump_point(workload)


class _RangesInSchema:
    @staticmethod
    def __get_pydantic_json_schema__(schema: Any, describe: Any) -> Any:
        return {"anyOf": [describe(schema), ranged.JSON_SCHEMA]}


if TYPE_CHECKING:
    WorkloadField = Workload
else:
    _Point = Annotated[Union[*_CLASSES], Discriminator("op"), BeforeValidator(_with_lower_case_op)]
    WorkloadField = Annotated[_Point, WrapValidator(ranged.parse_with_ranges), WrapSerializer(_dump), _RangesInSchema]
    """Any workload, as a field of a pydantic model. In an error's location, the `op` precedes the field's name."""

_ADAPTER: TypeAdapter[Workload] = TypeAdapter(WorkloadField)


def parse_workload(fields: object) -> Workload:
    """The canonical workload for a decoded JSON object. Raises `pydantic.ValidationError`."""
    return _ADAPTER.validate_python(fields)
