"""Reads the workloads in a file: one JSON object, a JSON array, or JSON Lines."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from service.problems import ProblemError, invalid
from tuner.workload import Workload, parse_workload

_SPACE = re.compile(r"\s*")


def read_workloads(path: str) -> list[Workload]:
    """Every workload in the file, in order; `-` is standard input. A fault is raised with its line and cause."""
    name = "standard input" if path == "-" else path
    try:
        content = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ProblemError(400, f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ProblemError(400, f"{name} is not a text file") from None

    workloads = []
    for place, fields in _values(name, text):
        try:
            workloads.append(parse_workload(fields))
        except ValidationError as error:
            raise ProblemError(422, f"{name}, {place}: {invalid(error.errors()).detail}") from None
    if not workloads:
        raise ProblemError(422, f"{name} holds no workloads")
    return workloads


def _values(name: str, text: str) -> Iterator[tuple[str, object]]:
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ProblemError(422, f"{name}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise ProblemError(422, f"{name}, line {line}: nested too deeply, or a number too long") from None
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
