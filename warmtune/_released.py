"""The five operators of release 0.1, as that release defined them. This module is frozen: new operators never join it.

The service validates workloads and describes libraries. The client needs its own copy of these five for three promises:
a cached answer serves every spelling while the service is down, an invalid workload is refused even then, and a
schedule that was stored without a signature can still be called.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema

from warmtune._runtime.signature import Argument, Signature

Fields = dict[str, Any]
Schema = core_schema.CoreSchema

ROWWISE = ("softmax", "layer_norm", "rms_norm")
ALIGNMENT = 64
"""The bytes to which the arguments of that release's libraries must be aligned."""
_DTYPE_SPELLINGS = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("i8", "s8"), "int8"),
    "bf16": "bfloat16",
}
_REQUIRED = object()


def _before(change: Callable[[Any], Any], schema: Schema) -> Schema:
    return core_schema.no_info_before_validator_function(change, schema)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _integer(least: int, most: int) -> Schema:
    return _before(_not_boolean, core_schema.int_schema(ge=least, le=most))


def _choice(*names: str, spelled: Callable[[str], str] = str.lower) -> Schema:
    def normalize(value: Any) -> Any:
        return spelled(value.strip()) if isinstance(value, str) else value

    return _before(normalize, core_schema.literal_schema(list(names)))


def _dtype(*names: str) -> Schema:
    return _choice(*names, spelled=lambda text: _DTYPE_SPELLINGS.get(text.lower(), text.lower()))


def _sides(count: int, least: int) -> Schema:
    """A list of `count` numbers, which may be given as one number or as [height, width]."""

    def repeat(value: Any) -> Any:
        if not isinstance(value, list):
            return [value] * count
        if len(value) not in (2, count):
            raise ValueError(f"expected one number or a list of {'2 or 4' if count == 4 else 2}, not {len(value)}")
        return value * (count // len(value))

    return _before(repeat, core_schema.list_schema(_integer(least, 2**15)))


_SIZE = _integer(1, 2**31 - 1)
_FLAG = core_schema.bool_schema(), False
_STEP = _choice("bias", "residual", "relu", "relu6", "gelu", "silu")
_PRODUCT: dict[str, tuple[Schema, Any]] = {
    "dtype": (_dtype("float32", "float16", "bfloat16", "int8"), "float32"),
    "epilogue": (core_schema.list_schema(_STEP, max_length=8), []),
    "allow_tf32": _FLAG,
    "constant_weights": _FLAG,
    "batch": (_SIZE, 1),
}
_FIELDS: dict[str, dict[str, tuple[Schema, Any]]] = {
    "matmul": {**_PRODUCT, **dict.fromkeys("mnk", (_SIZE, _REQUIRED)), "transpose_a": _FLAG, "transpose_b": _FLAG},
    "conv2d": {
        **_PRODUCT,
        **dict.fromkeys(("height", "width", "in_channels", "out_channels"), (_SIZE, _REQUIRED)),
        "stride": (_sides(2, least=1), [1, 1]),
        "padding": (_sides(4, least=0), [0, 0, 0, 0]),
        "dilation": (_sides(2, least=1), [1, 1]),
        "kernel": (_sides(2, least=1), _REQUIRED),
        "groups": (_SIZE, 1),
        "layout": (_choice("NCHW", "NHWC", spelled=str.upper), "NCHW"),
    },
    **{
        op: {
            **dict.fromkeys(("rows", "cols"), (_SIZE, _REQUIRED)),
            "dtype": (_dtype("float32", "float16", "bfloat16"), "float32"),
            "eps": (_before(_not_boolean, core_schema.float_schema(ge=0, le=1, allow_inf_nan=False)), 1e-5),
        }
        for op in ROWWISE
    },
}
"""For each operator, the schema and the default of each field but `op`."""


def parse(given: Mapping[str, Any]) -> Fields | None:
    """Give all the fields of a workload's JSON in their canonical spelling, or raise `ValueError` if it is invalid.

    The answer is None where only the service can judge: for a later operator, a range of sizes or a formula.
    """
    if not isinstance(given.get("op"), str):
        raise ValueError("op: should be the name of an operator")
    op = given["op"].strip().lower()
    if op not in _FIELDS or _has_range_or_formula(given):
        return None
    schemas = {
        name: core_schema.typed_dict_field(schema, required=default is _REQUIRED)
        for name, (schema, default) in _FIELDS[op].items()
    }
    validator = SchemaValidator(core_schema.typed_dict_schema(schemas, extra_behavior="forbid"))
    try:
        values = validator.validate_python({name: value for name, value in given.items() if name != "op"})
    except ValidationError as error:
        raise ValueError("; ".join(dict.fromkeys(map(_describe, error.errors())))) from None
    fields = {"op": op} | {name: values.get(name, default) for name, (_, default) in _FIELDS[op].items()}
    if op in ROWWISE:
        return fields | {"eps": 1e-5 if op == "softmax" else abs(fields["eps"])}
    _check_epilogue(fields)
    if op == "conv2d":
        _check_convolution(fields)
    return fields | {"allow_tf32": fields["allow_tf32"] and fields["dtype"] == "float32"}


def without_defaults(fields: Fields) -> Fields:
    """Keep the fields that make up the workload's key."""
    described = _FIELDS[fields["op"]]
    return {name: value for name, value in fields.items() if name == "op" or value != described[name][1]}


def signature(fields: Fields, workspace_bytes: int, packed_bytes: int) -> Signature:
    """Describe a library that the release built for this workload."""
    input_shapes, out_shape = _shapes(fields)
    dtype = fields["dtype"]
    out_dtype = "int32" if dtype == "int8" else dtype
    inputs = [
        Argument(name, shape, out_dtype if name in ("bias", "residual") else dtype, "input")
        for name, shape in input_shapes.items()
    ]
    prepare: tuple[Argument, ...] = ()
    if packed_bytes:
        packed = Argument("packed", (packed_bytes,), "uint8", "packed")
        prepare = Argument("b", input_shapes["b"], dtype, "constant"), packed
        inputs[1] = packed
    out = Argument("out", out_shape, out_dtype, "output")
    workspace = Argument("workspace", (workspace_bytes,), "uint8", "workspace")
    return Signature((*inputs, out, workspace), prepare, tuple(input_shapes), ALIGNMENT)


def label(fields: Fields) -> str:
    """Name the workload for a message, as in `matmul 64×64×64 NT float16 bias`."""
    op, dtype = fields["op"], fields["dtype"]
    if op in ROWWISE:
        eps = "" if fields["eps"] == 1e-5 else f" eps {fields['eps']}"
        return f"{op} {fields['rows']}×{fields['cols']} {dtype}{eps}"
    if op == "matmul":
        words = [f"{fields['batch']}×"] if fields["batch"] > 1 else []
        words += ["{m}×{n}×{k}".format_map(fields), "NT"[fields["transpose_a"]] + "NT"[fields["transpose_b"]]]
    else:
        words = ["{batch}×{height}×{width} {in_channels}→{out_channels}".format_map(fields)]
        words += [f"g{fields['groups']}"] if fields["groups"] > 1 else []
        stride = f"/{_shortest(fields['stride'])}" if max(fields["stride"]) > 1 else ""
        words += ["{}×{}".format(*fields["kernel"]) + stride]
        words += [f"d{_shortest(fields['dilation'])}"] if max(fields["dilation"]) > 1 else []
        centring = [(_span(fields, axis) - 1) // 2 for axis in (0, 1)] * 2
        words += [f"p{_shortest(fields['padding'])}"] if fields["padding"] != centring else []
        words += [fields["layout"]]
    flags = [word for word, name in (("tf32", "allow_tf32"), ("constant", "constant_weights")) if fields[name]]
    return " ".join((op, *words, dtype, *flags, *fields["epilogue"]))


def _has_range_or_formula(given: Mapping[str, Any]) -> bool:
    sizes, steps = [given.get(name) for name in ("m", "rows", "batch")], given.get("epilogue")
    has_formula = isinstance(steps, list) and any(re.search(r"\bx\b", str(step)) for step in steps)
    return has_formula or any(isinstance(size, dict) or ".." in str(size) for size in sizes)


def _describe(error: Mapping[str, Any]) -> str:
    message = "unknown field" if error["type"] == "extra_forbidden" else error["msg"].removeprefix("Value error, ")
    return f"{error['loc'][0]}: {message[:1].lower()}{message[1:]}"


def _check_epilogue(fields: Fields) -> None:
    for step in fields["epilogue"]:
        if step in ("bias", "residual") and fields["epilogue"].count(step) > 1:
            raise ValueError(f"epilogue: {step} may appear only once")
        if fields["dtype"] == "int8" and step not in ("bias", "residual", "relu"):
            raise ValueError(f"epilogue: int8 takes only bias, residual and relu, not {step}")


def _check_convolution(fields: Fields) -> None:
    for name in ("in_channels", "out_channels"):
        if fields[name] % fields["groups"]:
            raise ValueError(f"groups: {fields['groups']} does not divide {name} ({fields[name]})")
    for axis, name in enumerate(("height", "width")):
        span, padded = _span(fields, axis), _padded(fields, axis)
        if span > padded:
            raise ValueError(f"kernel: the filter spans {span}, more than the padded {name} of {padded}")


def _span(fields: Fields, axis: int) -> int:
    """The extent of the input that one output of a convolution sees. Axis 0 is the height, and 1 the width."""
    return int((fields["kernel"][axis] - 1) * fields["dilation"][axis] + 1)


def _padded(fields: Fields, axis: int) -> int:
    return int(fields[("height", "width")[axis]] + sum(fields["padding"][axis::2]))


def _shortest(sides: list[int]) -> str:
    while len(sides) > 1 and sides == sides[: len(sides) // 2] * 2:
        sides = sides[: len(sides) // 2]
    return "×".join(map(str, sides))


def _shapes(fields: Fields) -> tuple[dict[str, tuple[int, ...]], tuple[int, ...]]:
    """Give the shape of each input, in the order in which they are passed, and the shape of the output."""
    out: tuple[int, ...]
    if fields["op"] in ROWWISE:
        scales = {"softmax": (), "rms_norm": ("gamma",), "layer_norm": ("gamma", "beta")}[fields["op"]]
        out = fields["rows"], fields["cols"]
        return {"x": out, **dict.fromkeys(scales, (fields["cols"],))}, out
    if fields["op"] == "matmul":
        m, n, k = (fields[name] for name in "mnk")
        batch = (fields["batch"],) if fields["batch"] > 1 else ()
        a = batch + ((k, m) if fields["transpose_a"] else (m, k))
        b = batch + ((n, k) if fields["transpose_b"] else (k, n))
        out = *batch, m, n
    else:

        def image(count: int, channels: int, *sides: int) -> tuple[int, ...]:
            return (count, channels, *sides) if fields["layout"] == "NCHW" else (count, *sides, channels)

        n = fields["out_channels"]
        sides = [(_padded(fields, axis) - _span(fields, axis)) // fields["stride"][axis] + 1 for axis in (0, 1)]
        a = image(fields["batch"], fields["in_channels"], fields["height"], fields["width"])
        b = image(n, fields["in_channels"] // fields["groups"], *fields["kernel"])
        out = image(fields["batch"], n, *sides)
    optional = {"bias": (n,), "residual": out}
    return {"a": a, "b": b, **{name: shape for name, shape in optional.items() if name in fields["epilogue"]}}, out
