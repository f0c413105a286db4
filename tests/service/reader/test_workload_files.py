"""Workload files as people save them: every form gives the same workloads, or a message with the line and the cause."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from service import reader
from service.problems import ProblemError
from service.reader.skipped import Skipped
from service.reader.text import naming
from tuner.ops import parse_workload

SAMPLES = Path(__file__).with_name("samples")
MATMUL = '{"op": "matmul", "m": 1024, "n": 2, "k": 3}'
CONV = "op;height;width;in_channels;out_channels;kernel;padding\nconv2d;8;8;4;4;3;"
QUICK = settings(
    max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=[HealthCheck.too_slow]
)


def read(content):
    with naming("file"):
        return reader.read_stream(io.BytesIO(content if isinstance(content, bytes) else content.encode()), Skipped())


sizes, small = st.integers(1, 200_000), st.integers(1, 5)
products = {
    "dtype": st.sampled_from(["float32", "float16", "bfloat16"]),
    "epilogue": st.lists(st.sampled_from(["bias", "residual", "relu6", "gelu"]), unique=True),
    "batch": sizes,
}
pairs = small | st.lists(small, min_size=2, max_size=2)
workloads = st.one_of(
    st.fixed_dictionaries(
        {"op": st.just("matmul"), "m": sizes, "n": sizes, "k": sizes},
        optional=products | {"transpose_b": st.booleans()},
    ),
    st.fixed_dictionaries(
        {"op": st.just("conv2d"), "kernel": pairs, "in_channels": sizes, "out_channels": sizes}
        | {"height": st.integers(5, 99), "width": st.integers(5, 99)},
        optional=products | {"padding": pairs | st.lists(small, min_size=4, max_size=4), "layout": st.just("NHWC")},
    ),
    st.fixed_dictionaries(
        {"op": st.just("rms_norm"), "rows": sizes, "cols": sizes}, optional={"eps": st.floats(1e-12, 1)}
    ),
)


@st.composite
def files(draw):
    """Some workloads, and the bytes of one way to save them."""
    rows = draw(st.lists(workloads, min_size=1, max_size=4))
    case, space = draw(st.sampled_from([str, str.upper, str.title])), draw(st.sampled_from(["", " ", "\xa0"]))
    number, separator = draw(st.sampled_from(["{}", "{}.0"])), draw(st.sampled_from([",", ";", "\t", "lines", "array"]))

    def spell(name, value):
        if isinstance(value, list):
            value = "+".join(value) if name == "epilogue" else "x".join(map(str, value))
        return space + case(number.format(value) if type(value) is int else str(value)) + space

    if separator in ("lines", "array"):
        spelt = [{space + case(name): spell(name, value) for name, value in row.items()} for row in rows]
        chosen = draw(st.sampled_from([rows, spelt]))
        text = json.dumps(chosen, indent=1) if separator == "array" else "\n\n".join(map(json.dumps, chosen))
    else:
        names = draw(st.permutations(sorted({name for row in rows for name in row})))
        table = io.StringIO(newline="")
        table.write(draw(st.sampled_from(["", "Shapes; m, n and k of «our» models\n\n", f"sep={separator}\n"])))
        quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        writer = csv.writer(table, delimiter=separator, lineterminator="\n", quoting=quoting)
        writer.writerow(space + case(name) for name in names)
        for row in rows:
            writer.writerows([[spell(name, row.get(name, "")) for name in names], [""] * len(names), []])
        text = table.getvalue()
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    content = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])))
    return rows, draw(st.sampled_from([bytes, gzip.compress]))(content)


@QUICK
@given(files())
def test_how_a_file_was_saved_changes_nothing(file):
    rows, content = file
    assert read(content) == list(map(parse_workload, rows))


@settings(QUICK, max_examples=300)
@given(
    st.sampled_from(sorted(SAMPLES.iterdir())),
    st.integers(0, 450),
    st.integers(0, 30),
    st.binary(max_size=4) | st.text('{}[]",;:\\#x-+.e019\n\t ', max_size=6).map(str.encode),
)
def test_a_damaged_file_is_read_or_refused_as_bad_input(sample, start, length, filler):
    content = sample.read_bytes()
    try:
        assert all(workload.tensors for workload in read(content[:start] + filler + content[start + length :]))
    except ProblemError as problem:
        assert problem.exit_status == 2 and problem.detail.startswith("file")


def test_the_table_and_the_json_samples_agree():
    lines = (SAMPLES / "workloads.jsonl").read_text().splitlines()
    assert reader.read_workloads(str(SAMPLES / "workloads.csv")) == [parse_workload(json.loads(x)) for x in lines]


@pytest.mark.parametrize(
    "text",
    [
        f"// ours\n[{MATMUL[:-1]}, # the last\n}},\n]",
        f"```json\n{MATMUL}\n```",
        f'{MATMUL[:-1]}, /* }} */ "rows": "#N/A" # a "quote {{\n}}',
        "M,N,K\n1024,2,3\nM,N,K\n",
        ",m,n,k,dtype\n0,1024,2,3,torch.float32\n",
        "Размеры\nop,m,n,k\nmatmul,1024,2,3\n",
        "Größen\nop,m,n,k\nmatmul,1\xa0024,2,".encode() + "\xa03\n".encode("cp1252"),
        ',OP,M,N,K,# remarks\n0,matmul,"1,024",2,3,first layer\n',
        "# op,m,n,k,rows\n# a comment\nmatmul,1 024,2.00,'3,n/a\n\ufeffop,m,n,k,rows\n",
        "op;m;n;k;dtype\nmatmul;1,024E+03;2,0;3\n",
    ],
)
def test_what_editors_and_spreadsheets_add_is_passed_over(text):
    assert read(text) == read(MATMUL)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'{MATMUL}\n\n{MATMUL[:-1]}, "M": 5}}', "line 3: m is given twice"),
        (f'[\n{MATMUL},\n{MATMUL[:-1]}, "strides": 2}}]', r"line 3: strides: unknown field \(did you mean stride\?\)"),
        (f'{MATMUL[:-1]}, "batch": NaN}}', "line 1: batch: it is marked as not available"),
        (f"[\n{MATMUL},", "line 1: .* cut short"),
        (f"{MATMUL}\n{MATMUL[:-9]}", "line 2: .* cut short"),
        ('{\n"op": "matmul"\n"m": 1}', "line 3: not valid JSON"),
        ('{"m": ' + "[" * 30_000 + "}", "nested too deeply"),
        ("op,m,n,k\nmatmul,1.024,2,3\n", "line 2: m: .* thousands or decimals"),
        ("op;m;n;k\nmatmul;1,000;2;3\n", "line 2: m: .* thousands or decimals"),
        ("op,m,n,k\nmatmul,1.02E+03,2,3\n", "line 2: m: .* rounded"),
        ("op,m,n,k\nmatmul,1,024,2,3\n", "line 2: cell 5, '3', is under no header"),
        ("op,m,n,k\nmatmul,64.5,2,3\n", "line 2: m: should be a whole number"),
        ("op,m,n,k,dtype\nmatmul,1,2,3", "line 2: .* cut short"),
        ('op,m,n,k\n"matmul,1,2,3\nmatmul,1,2,3\n', "line 2: a quote"),
        ("op,m,n,k\n" + "," * 70_000, "line 2: .* limit of 65,536"),
        ("title\nop,m,n,k,K\n", "line 2: two columns are named k"),
        ("op,m,n,k,rows\ngemm,1,2,3,\n", "line 2: op: should be one of .*, not 'gemm'"),
        ("op,m,n,k,rows\nmatmul,1,2,3,4\n", "line 2: rows: matmul has no such field"),
        ("rows,cols,dtype\n1,2,half\n", "line 1: the header has no `op` column"),
        ("m,n,k,rows\n1,2,3,\n", "line 1: the header has no `op` column"),
        ("label,workload\nx,{}\n", "line 2: .* not a file of workloads"),
        ("id,label,workload\n1,x\n", "line 2: the `workload` cell should hold one workload"),
        ("conv -n\nconv -n 1\nconv -c x\n", "line 1: -n has no value; line 3: -c should be a whole number, not 'x'$"),
        ("conv -n\n" * 30, "line 20: -n has no value; and more after these$"),
        (CONV + "1,0\n", "line 2: padding: '1,0' may be one number or two"),
        ("\nMIOpenDriver conv -n 1 --stride 2", "line 2: '--stride' is not a flag"),
        ("MIOpenDriver conv -n 1 -c", "line 1: -c has no value"),
        ("MIOpenDriver conv -c 3 -g 2", "line 1: groups: 2 does not divide"),
        ("matmul 1 2 3", "not JSON"),
        (f"{MATMUL[:-1]}\n{MATMUL}", "line 1: .* is a `}` missing"),
        ('{"op": "matmul", "m": , "n": 2, "k": 3}', "line 1: not valid JSON"),
        ('{"traceEvents": [{"ph": "X", "args": {}}]}', "line 1: it is JSON, but not a file of workloads"),
        ('{"traceEvents": [' + '{"ph": "X"},' * 9000 + "{}]}", "line 1: it is JSON, but not a file of workloads"),
        ('[{"name": "aten::mm", "ph": "X"}]', "line 1: it is JSON, but not a file of workloads"),
        (f'{{"workloads": [{MATMUL}]}}', "given alone or in an array"),
        (b"PK\x03\x04", "workbook"),
        (gzip.compress(MATMUL.encode(), mtime=0)[:-9], "cut short"),
    ],
    ids=lambda value: None if len(value) < 80 else "long",
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_line_and_cause(content, message):
    with pytest.raises(ProblemError, match=message):
        read(content)


def test_a_miopen_log_gives_its_forward_convolutions_and_reports_the_rest(capsys):
    first, second = reader.read_workloads(str(SAMPLES / "miopen.log"))
    image = {"op": "conv2d", "batch": 32, "in_channels": 64, "height": 56, "width": 28, "out_channels": 128}
    window = {"kernel": [3, 1], "padding": [1, 0], "stride": [2, 1], "dilation": [1, 2], "groups": 2}
    assert first == parse_workload(image | window | {"layout": "NHWC", "dtype": "float16"})
    assert second.label == "conv2d 1×224×224 3→64 7×7/2 NCHW float32 bias"
    report = capsys.readouterr().err
    assert all(part in report for part in ("lines 3, 5: a backward pass", "line 6: MIOpenDriver bn", "transposed"))
    (continued,) = read("convbfp16 --batchsize=2 \\\n -y 5 -x 5 -z same > out.txt")
    assert (continued.batch, continued.padding, continued.dtype) == (2, (2, 2, 2, 2), "bfloat16")


@pytest.mark.parametrize(
    ("command", "fields"),
    [
        ("conv -M 0", {"allow_tf32": True}),
        ("conv --math_type 1", {}),
        ("conv -V -k 8 -t", {"out_channels": 8}),
        ("convfp16 -M 0", {"dtype": "float16"}),
        ("conv -N 1 --tuning_policy 3 -& 3 -~ 1 -J 1 --use_hip_graph 1 --init_output_nan 1 -r 1 -U -1 -S -1", {}),
        ("conv -F 5 -g 0 -p 2 -z valid", {}),
        ("conv -p 2 -q 1 -l 2 -z valid", {"padding": [2, 1], "dilation": [2, 1]}),
        ("conv -j 2 -z same", {"dilation": [1, 2]}),
        ("conv -y 1 -x 1 -p 1 -l 2 -z same", {"kernel": 1, "dilation": [2, 1]}),
        ("conv -y 1 -x 1 -I NHWC -O NHWC", {"kernel": 1, "layout": "NHWC"}),
        ("conv -k 3 -g 3 -I NHWC -O NHWC", {"out_channels": 3, "groups": 3, "layout": "NHWC"}),
        ("conv -c 1 -O NHWC", {"in_channels": 1, "layout": "NHWC"}),
        ("conv -H 3 -W 3 -I NHWC -f NHWC", {"height": 3, "width": 3, "layout": "NHWC"}),
        ("conv -y 1 -x 1 -f NHWC", {"kernel": 1}),
    ],
)
def test_miopen_flags_mean_what_they_do_to_the_driver(command, fields):
    defaults = {"batch": 100, "in_channels": 3, "height": 32, "width": 32, "out_channels": 32, "kernel": 3}
    assert read(f"MIOpenDriver {command}") == [parse_workload({"op": "conv2d"} | defaults | fields)]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("conv --in_layout NHWC", "a layout other than"),
        ("conv -I NHWC -O NHWC", "a layout other than"),
        ("conv -y 1 -x 1 -f CHWN", "a layout other than"),
        ("convfp16 -Z 1 -L 4", "a layout other than"),
        ("convfp16 --in_cast_type fp8 -R fp8", "cast to another type"),
        ("conv --in_d 8 --fil_d 3 --spatial_dim 3 --in_layout NDHWC", "3-D"),
        ("conv -F 6", "backward"),
        ("convfp8 -n 1", "convfp8 is not tuned"),
    ],
)
def test_a_miopen_convolution_that_is_no_workload_is_skipped_with_the_reason(command, reason):
    skipped = Skipped()
    assert reader.read_stream(io.BytesIO(f"MIOpenDriver {command}".encode()), skipped) == []
    assert reason in skipped.sentences()[0]


def test_past_a_limit_the_refusal_names_it(monkeypatch):
    monkeypatch.setattr(reader, "MAX_WORKLOADS", 2)
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 2**20)
    assert len(read(MATMUL * 2)) == 2
    with pytest.raises(ProblemError, match="limit of 2 workloads"):
        read(MATMUL * 3)
    with pytest.raises(ProblemError, match="limit of 1 MiB"):
        read(gzip.compress(b" " * 2**21))
