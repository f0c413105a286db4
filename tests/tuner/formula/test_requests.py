"""What a formula's request may say, what it means, and how a fault in it is reported."""

import json
import pickle
import random

import pytest
from pydantic import ValidationError

from tests.tuner.formula.cases import formula, integers
from tuner.ops import parse_workload
from tuner.ops.formula.examples import random_formula

X = {"x": [4, 6]}


def refusal(inputs, *define, **fields):
    with pytest.raises(ValidationError) as raised:
        formula(inputs, *define, **fields)
    (error,) = raised.value.errors()
    return f"{error['loc'][1]}: {error['msg'].removeprefix('Value error, ')}"


def test_inputs_come_in_the_order_in_which_they_are_first_named():
    inputs = {"place": [8, 4], "ids": integers(8), "table": [100, 4]}
    w = formula(inputs, "y[t,c] = table[ids[t], c] + place[t,c]", "n = sum(ids[t] > 0)", outputs=["n", "y"])
    main = [(each.name, each.shape) for each in w.signature(64, 0).main]
    assert main == [
        ("table", (100, 4)),
        ("ids", (8,)),
        ("place", (8, 4)),
        ("n", ()),
        ("y", (8, 4)),
        ("workspace", (64,)),
    ]


def test_spellings_of_one_formula_have_one_key():
    plain = formula({"x": [4, 6], "g": [6]}, "s[i] = sum(x[i,c])", "y[i,c] = s[i] * g[c] + 1e-6", dtype="float16")
    respelt = {
        "op": "Formula",
        "dtype": "fp16",
        "inputs": {"g": {"shape": [6], "dtype": "half"}, "x": {"shape": [4, 6]}},
        "define": "  s[i,]=sum((x[i, c]))\r\ny[i ,\xa0c] = (s[i]*g[c])+0.000001\n",
        "outputs": [{"name": "y", "dtype": "float16"}],
        "extents": {"c": 6},
        "fill": {"x": 0},
    }
    assert parse_workload(respelt) == plain == pickle.loads(pickle.dumps(plain))
    assert json.loads(plain.key) == {
        "op": "formula",
        "dtype": "float16",
        "inputs": {"g": [6], "x": [4, 6]},
        "define": ["s[i] = sum(x[i,c])", "y[i,c] = s[i] * g[c] + 1e-6"],
    }


def test_infinite_fills_are_stored_as_json():
    w = formula({"x": [4]}, "y[i] = x[i - 1]", extents={"i": 4}, fill={"x": "-inf"})
    assert json.loads(w.key)["fill"] == json.loads(w.model_dump_json())["fill"] == {"x": "-inf"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y[i] = x[i,j]", "line 1, column 12: the index j is neither on the left nor inside"),
        ("y[i,j] = x[i,j] ^ 2", "column 17: the character '^' has no meaning in a formula; write **"),
        ("y[i,j] = 2x[i,j]", "column 11: an operator such as * should follow"),
        ("  y[i,j] = (x[i,j]", "column 12: '(' was never closed"),
        ("y[i,j] = sigmod(x[i,j])", "column 10: sigmod is not a function of a formula (did you mean sigmoid?)"),
        ("y[i,j] = max(x[i,j], 0)", "maximum compares two values"),
        ("y[i] = sum(x[i,j], axis=1)", "column 8: a function takes no keywords"),
        ("y[i] = x[i]", "column 8: x takes 2 subscripts, not 1"),
        ("y[i,j] = x[i,j] + y[i,j]", "column 19: y is neither an input nor defined on an earlier line"),
        ("y[i,j] = x[i / 2, j]", "column 12: a subscript should be an integer"),
        ("y[i,i] = x[i,i]", "column 5: the index i is on the left twice"),
        ("y[i + 1] = x[i,0]", "column 3: only indices may stand on the left"),
        ("x[i,j] = 1", "x is an input or is already defined"),
        ("y[i] = x[i,i]", "column 8: the index i runs over 4 in x, but over 6 in x"),
        ("y[i,p] = x[i, 2 * p]", "column 5: the index p has no extent"),
        ("y = max(sum(x[i,j]))", "the inner reduction leaves max no index"),
        ("y = mean(x[i,0] - log(sum(exp(x[i,j]))))", "unclear whether the inner reduction runs over i, as mean does"),
        ("y[i,j] = x[i,j] * 1e39", "too large for float32"),
        ("y[i,j] = x[i,j].real", "column 10: this is no number"),
        ("y[i,j] = __import__(x[i,j])", "__import__ is not a function"),
        ("import os", "a line should define one tensor"),
        ("y[i,j] = " + "-" * 100 + "x[i,j]", "nested 64 deep"),
        ("y[i,j] = " + "(" * 900 + "x[i,j]" + ")" * 900, "too many nested parentheses"),
        ("y[i,j] = x[i,j]" + " " * 2000, "a line may have 2,000 characters"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_in_a_line_is_placed_and_explained(line, message):
    found = refusal(X, line)
    assert found.startswith("define: line 1, column ") and message in found


def test_a_fault_in_another_field_names_that_field():
    line = "y[i,j] = x[i,j]"
    assert refusal(X | {"z": [1]}, line) == "inputs: z is not read by any line"
    assert refusal({"workspace": [1]}, "y[i] = workspace[i]").startswith("inputs: the name workspace is kept")
    assert refusal(X, line, outputs=["x"]) == "outputs: x is not defined by a line"
    assert refusal(X, line, outputs=["y", "y"]) == "outputs: y is listed twice"
    assert refusal(X, line, extents={"k": 2}) == "extents: k is not an index of the formula"
    assert refusal(X, line, fill={"z": 1}) == "fill: z is not a tensor of the formula"
    assert refusal(X, line, fill={"x": "nan"}).startswith("fill: should be a number")
    assert refusal({"x": integers(4, 6)}, line, fill={"x": "inf"}).startswith("fill: x holds integers")
    assert refusal(X, line, given_inputs={}).startswith("given_inputs: Extra")


def test_limits_are_stated():
    assert refusal(X, *["y[i,j] = x[i,j]"] * 100_000) == "define: it may have at most 64 items, not 100,000"
    sums = [f"y{n}[i] = sum(x[i,j] + {n})" for n in range(40)]
    assert "line 33, column 1: a formula may have 1,024 operations and 32 reductions" in refusal(X, *sums)
    assert "operations; the limit is" in refusal({"x": [2**24]}, "y[i] = sum(x[i] * x[j])")
    assert "the limit is" in refusal({"x": [2**16]}, "y = sum(x[i] * x[j])")


def test_a_mangled_formula_is_refused_or_keeps_its_meaning_when_stored():
    rng, accepted = random.Random(0), 0
    pieces = [
        *"()[],.+-*/%<=>_ \0é0e;:'\\",
        "**",
        "//",
        " not ",
        " if ",
        "sum(",
        "inf",
        "1e400",
        "lambda",
        "True",
        "x0",
        "t0",
    ]
    for _ in range(300):
        request = random_formula(rng)
        line = request["define"][number := rng.randrange(len(request["define"]))]
        at = rng.randrange(len(line))
        request["define"][number] = line[:at] + rng.choice([*pieces, ""]) + line[at + rng.choice((0, 1, 3)) :]
        try:
            workload = parse_workload(request)
        except ValidationError:
            continue
        accepted += 1
        assert parse_workload(json.loads(workload.key)).equations.definitions == workload.equations.definitions
    assert 5 < accepted < 150
