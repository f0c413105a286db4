"""Reads convolutions from MIOpenDriver commands, alone or among the other lines of a log."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from service.reader.fields import tidy, workload_from
from service.reader.skipped import Skipped
from service.reader.text import InputError, lines_of
from tuner.ops import Workload

_DTYPES = {"conv": "float32", "convfp16": "float16", "convbfp16": "bfloat16", "convint8": "int8"}
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "in_h": ("H", "32"),
    "in_w": ("W", "32"),
    "out_channels": ("k", "32"),
    "fil_h": ("y", "3"),
    "fil_w": ("x", "3"),
    "pad_h": ("p", "0"),
    "pad_w": ("q", "0"),
    "conv_stride_h": ("u", "1"),
    "conv_stride_w": ("v", "1"),
    "dilation_h": ("l", "1"),
    "dilation_w": ("j", "1"),
    "group_count": ("g", "1"),
    "forw": ("F", "0"),
    "bias": ("b", "0"),
    "spatial_dim": ("_", "2"),
    "tensor_vect": ("Z", "0"),
    "math_type": ("M", "1"),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "in_layout": ("I", "nchw"),
    "fil_layout": ("f", "nchw"),
    "out_layout": ("O", "nchw"),
}
"""Each flag's letter, and the driver's default."""
_NAMES = {spelling: name for name, (letter, _) in _FLAGS.items() for spelling in (f"-{letter}", f"--{name}")}
_IGNORED = {f"-{letter}" for letter in "tiVswSPoCdeaDGLNJrXY!@$#^%&~"} | {
    f"--{name}"
    for names in (
        "time iter verify search wall solution printconv dump_output verification_cache gpubuffer_check gpualloc",
        "in_data weights in_bias dout_data vector_length pad_val init_output_nan tuning_policy use_hip_graph",
        "trans_output_pad_h trans_output_pad_w trans_output_pad_d in_d fil_d pad_d conv_stride_d dilation_d",
    )
    for name in names.split()
}
"""The flags that change nothing that the driver computes, or that belong to convolutions which are skipped."""
_FAULTS_SHOWN = 20
_LAYOUTS = ("in_layout", "fil_layout", "out_layout")
_OTHER_LAYOUT = "a layout other than NCHW or NHWC throughout"
_COMMAND = re.compile(
    r"(?:MIOpenDriver(?:\.exe)?[\"']?[ \t\xa0]++|^[ \t]*+(?=conv))(\w++)[ \t\xa0]++(?=-)", re.I | re.M
)
_END_OF_FLAGS = re.compile(r"\s(?:#|\d?>|\||&)|[;\"']")


class _NotTunedError(Exception):
    """The command is valid, but describes something that warmtune does not tune."""


def is_miopen(text: str) -> bool:
    return _COMMAND.search(text) is not None


def read_miopen(text: str, skipped: Skipped) -> Iterator[Workload]:
    """Yield each command's workload. The bad commands are raised together, once the whole log has been read."""
    faults: list[InputError] = []
    for number, line in _joined_lines(text):
        if line.startswith("#"):
            continue
        for command in _COMMAND.finditer(line):
            try:
                yield _read_command(command, number)
            except _NotTunedError as reason:
                skipped.add(str(reason), number)
            except InputError as fault:
                faults.append(fault)
        if len(faults) > _FAULTS_SHOWN:
            break
    if faults:
        causes = [str(faults[0]), *(f"line {fault.line}: {fault}" for fault in faults[1:_FAULTS_SHOWN])]
        more = ["and more after these"] if len(faults) > _FAULTS_SHOWN else []
        raise InputError("; ".join(causes + more), faults[0].line)


def _read_command(command: re.Match[str], line: int) -> Workload:
    if (dtype := _DTYPES.get(command[1].lower())) is None:
        raise _NotTunedError(f"MIOpenDriver {command[1][:40]} is not tuned")
    flags = _END_OF_FLAGS.split(command.string[command.end() : command.end() + 4096], maxsplit=1)[0]
    settings = _settings(flags, line)
    return _workload(_fields(settings, dtype, line), settings, line)


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines as a shell reads them, where a backslash at the end continues the line."""
    held: list[str] = []
    for number, line in enumerate(map(tidy, lines_of(text)), 1):
        held.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number - len(held) + 1, " ".join(held)
            held = []
    if held:
        raise InputError("the last line ends in a backslash; is the file cut short?", number)


def _settings(flags: str, line: int) -> dict[str, str]:
    words, given = deque(flags.replace("=", " ").split()), dict[str, str]()
    while words:
        flag = words.popleft()
        if flag not in _NAMES and flag not in _IGNORED:
            raise InputError(f"{flag[:40]!r} is not a flag of MIOpenDriver conv", line)
        value = words.popleft().lower() if words and not re.match(r"-\D", words[0]) else None
        if flag in _IGNORED:
            continue
        if value is None:
            raise InputError(f"{flag} has no value", line)
        if given.setdefault(_NAMES[flag], value) != value:
            raise InputError(f"{flag} is given twice, with different values", line)
    return {name: default for name, (_, default) in _FLAGS.items()} | given


def _fields(settings: dict[str, str], dtype: str, line: int) -> dict[str, Any]:
    def number(name: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}(\.0)?", settings[name]):
            raise InputError(f"-{_FLAGS[name][0]} should be a whole number, not {settings[name][:40]!r}", line)
        return int(settings[name].removesuffix(".0"))

    def pair(name: str) -> tuple[int, int]:
        return number(f"{name}_h"), number(f"{name}_w")

    if number("forw") and not number("forw") & 1:  # bits: forward, data, weights; 0 is all three
        raise _NotTunedError("a backward pass")
    if settings["mode"] not in ("conv", "trans") or settings["pad_mode"] not in ("default", "same", "valid"):
        raise InputError("-m should be conv or trans, and -z default, same or valid", line)
    for reason, applies in {
        "a transposed convolution": settings["mode"] == "trans",
        "a 3-D convolution": number("spatial_dim") != 2,
        _OTHER_LAYOUT: number("tensor_vect") or not {settings[name] for name in _LAYOUTS} <= {"nchw", "nhwc"},
        "a tensor that is cast to another type": any(settings[f"{x}_cast_type"] != "-1" for x in ("in", "wei", "out")),
    }.items():
        if applies:
            raise _NotTunedError(reason)

    size, kernel, stride, padding = pair("in"), pair("fil"), pair("conv_stride"), pair("pad")
    # Where dilation spreads the filter, the driver keeps -p and -q whatever the mode.
    pad_mode = settings["pad_mode"] if (1, 1) in (pair("dilation"), kernel) else "default"
    if pad_mode == "valid":
        padding = (0, 0)
    elif pad_mode == "same" and all(stride):
        totals = [max(kernel[axis] - (size[axis] % stride[axis] or stride[axis]), 0) for axis in (0, 1)]
        padding = (totals[0] // 2, totals[1] // 2)
    return {
        "op": "conv2d",
        "batch": number("batchsize"),
        "height": size[0],
        "width": size[1],
        "in_channels": number("in_channels"),
        "out_channels": number("out_channels"),
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": pair("dilation"),
        "groups": max(number("group_count"), 1),
        "dtype": dtype,
        "allow_tf32": dtype == "float32" and number("math_type") == 0,
        "epilogue": ("bias",) if number("bias") else (),
    }


def _workload(fields: dict[str, Any], settings: dict[str, str], line: int) -> Workload:
    """Return the workload in the command's layout.

    A tensor with one channel or one pixel is the same in both layouts, so a log may name either for it.
    """
    if (layouts := {settings[name] for name in _LAYOUTS}) == {"nchw", "nhwc"}:
        data, weights, *_, out = workload_from(fields.items(), line).tensors
        shapes = zip(_LAYOUTS, (data.shape, weights.shape, out.shape), strict=True)
        layouts = {settings[name] for name, (_, channels, height, width) in shapes if min(channels, height * width) > 1}
    if len(layouts) > 1:
        raise _NotTunedError(_OTHER_LAYOUT)
    return workload_from([*fields.items(), ("layout", layouts.pop() if layouts else settings["in_layout"])], line)
