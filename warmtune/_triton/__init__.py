"""`@warmtune.autotune`. Triton and PyTorch are imported only when it is applied."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmtune._client import Client
from warmtune._errors import WarmtuneError


def autotune(
    configs: Sequence[Any] | None = None,
    key: Sequence[str] = (),
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    space: Mapping[str, Sequence[Any]] | None = None,
    reference: Any = None,
    outputs: Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    name: str | None = None,
    client: Client | None = None,
) -> Callable[[Any], Any]:
    """Tune a Triton kernel from the history, in place of `triton.autotune`, whose arguments it takes.

    `space` gives the values of each knob, in place of `configs`. A config is rejected if its `outputs` differ from
    those of the `reference` by more than `atol + rtol * abs(expected)`. The reference is by default the first config
    that runs. It may be another `triton.Config`, or a function that takes a dict of the kernel's arguments, and gives
    a dict of the expected tensors by the arguments' names. Kernels with one `name` share their history.
    """
    try:
        from warmtune._triton.autotuner import StudyAutotuner
        from warmtune._triton.checking import Check
    except ModuleNotFoundError as error:
        raise WarmtuneError(f"warmtune.autotune needs Triton and PyTorch, and {error.name} is not installed") from None

    def decorate(fn: Any) -> Any:
        if not hasattr(fn, "arg_names"):
            raise TypeError("put @warmtune.autotune above @triton.jit")
        return StudyAutotuner(
            fn,
            configs,
            space,
            Check(reference, outputs, rtol, atol),
            name,
            client,
            key=key,
            prune_configs_by=prune_configs_by,
            reset_to_zero=reset_to_zero,
            restore_value=restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
        )

    return decorate
