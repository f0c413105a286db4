"""A small CNN and a transformer block, spelt as exporters spell them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Builder:
    """`builder.Relu(x)` adds a node and gives its output's name. Arrays and numbers become weights."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.nodes, self.weights, self.inputs = [], [], []

    def input(self, name, shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def random(self, *shape, scale=1.0, mean=0.0):
        return (self.rng.standard_normal(shape) * scale + mean).astype(np.float32)

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op):
        def add(*inputs, **attributes):
            name = f"{op.lower()}{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, [self._name(x) for x in inputs], [name], name, **attributes))
            return name

        return add

    def save(self, path, *outputs, opset=13, **options):
        described = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, described, self.weights)
        others = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset), *others], ir_version=10)
        onnx.save(model, path, **options)
        return path


def cnn(path, batch=2, **options):
    b = Builder()

    def conv(x, ins, outs, size, group=1, **attributes):
        weights = b.random(outs, ins // group, size, size, scale=(ins // group * size * size) ** -0.5)
        statistics = (b.random(outs, scale=0.1, mean=mean) for mean in (1, 0, 0, 1))
        return b.BatchNormalization(b.Conv(x, weights, group=group, **attributes), *statistics)

    x = b.Relu(conv(b.input("image", [batch, 3, 20, 20]), 3, 16, 3, strides=[2, 2], auto_pad="SAME_UPPER"))
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        inner = b.Clip(conv(x, 16, 16, 3, group=16, pads=[1] * 4), 0.0, 6.0)
        x = b.Relu(b.Add(conv(inner, 16, 16, 1), x))
    features = b.Flatten(b.GlobalAveragePool(x))
    return b.save(path, b.Gemm(features, b.random(10, 16), b.random(10), transB=1), **options)


def transformer(path):
    b, width, heads = Builder(), 32, 2

    def linear(x, ins, outs):
        return b.Add(b.random(outs), b.MatMul(x, b.random(ins, outs, scale=ins**-0.5)))

    def layer_norm(x):
        centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
        spread = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[-1]), 1e-12))
        return b.Add(b.Mul(b.Div(centred, spread), b.random(width, mean=1, scale=0.1)), b.random(width))

    def reshape(x, *last):
        return b.Reshape(x, b.Concat(b.Slice(b.Shape(x), [0], [2]), last, axis=0))

    tokens, mask = (b.input(name, ["batch", "length"], TensorProto.INT64) for name in ("tokens", "mask"))
    x = layer_norm(b.Gather(b.random(50, width), tokens))
    q, k, v = (
        b.Transpose(reshape(linear(x, width, width), heads, -1), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    hidden = b.Sub(1.0, b.Cast(b.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT))
    scores = b.Add(b.Div(b.MatMul(q, k), 4.0), b.Mul(hidden, float(np.finfo(np.float32).min)))
    mixed = reshape(b.Transpose(b.MatMul(b.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3]), width)
    x = layer_norm(b.Add(linear(mixed, width, width), x))
    wide = linear(x, width, 64)
    wide = b.Mul(b.Mul(wide, b.Add(b.Erf(b.Div(wide, 2**0.5)), 1.0)), 0.5)
    return b.save(path, b.Add(linear(wide, 64, width), x), x)


TRANSFORMER_SHAPES = {"tokens": (2, 9)}
