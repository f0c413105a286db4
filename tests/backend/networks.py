"""Small networks that have every kind of layer that the backend serves, and ways to compile and compare them."""

import torch
from torch import nn
from torch.nn import functional

import warmtune

QUICK = {"warmtune.max_trials": 1, "warmtune.always_swap": True}


def compiled(model, **settings):
    options = QUICK | settings.pop("options", {})
    return torch.compile(model, backend=warmtune.torch_backend, options=options, fullgraph=True, **settings)


def swapped():
    """The operator and the epilogue of each row of the report that runs on warmtune."""
    rows = [row for row in warmtune.compile_report().rows if row.swapped]
    return [(row.workload["op"], *row.workload.get("epilogue", ())) for row in rows]


def kernels_called(run, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(*inputs)
    return sum(event.name == "warmtune::run" for event in profile.events())


def assert_near(got, wanted, tolerance=1e-4):
    assert (got.shape, got.dtype, got.stride()) == (wanted.shape, wanted.dtype, wanted.stride())
    assert (got.float() - wanted.float()).norm() <= tolerance * wanted.float().norm()


class Mixed(nn.Module):
    """A convolution with a batch norm and a residual, attention over a joint projection, and a gated product."""

    def __init__(self, width=16):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        for values in (self.norm.running_mean, self.norm.running_var, self.norm.weight, self.norm.bias):
            nn.init.uniform_(values, 0.5, 1.5)

    def forward(self, x):
        tokens = functional.hardswish(self.norm(self.conv(x)) + x).flatten(2).transpose(1, 2)
        q, k, v = functional.gelu(self.qkv(tokens)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return functional.silu(self.gate(heads)) * self.up(heads)


def perceptron(width=16):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))


def gradients(model, run, x):
    """The output, and the gradients of the input and of each parameter."""
    x = x.clone().requires_grad_()
    out = run(x)
    weights = torch.linspace(-1, 1, out.numel(), device=x.device).view_as(out).to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], weights)]
