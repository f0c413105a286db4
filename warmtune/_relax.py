"""Puts winners into a TVM pipeline of the user's own. This is the only part of the client that needs the compiler."""

import functools
import importlib.util
import os
from collections import Counter
from pathlib import Path
from typing import Any

from warmtune._client import Client
from warmtune._errors import NotTunedError, WarmtuneError
from warmtune._runtime.libraries import load_runtime

_LIBRARIES = "warmtune.libraries"


def relax_workloads(module: Any) -> list[dict[str, Any]]:
    """List each distinct `workload` in a Relax module with its `count`, as the `layers` of `POST /v1/models`."""
    _require_tuner("relax_workloads")
    from tuner.models.layers import find_layers

    counts = Counter(layer.workload for layer in find_layers(module))
    return [{"workload": w.model_dump(mode="json", exclude_defaults=True), "count": n} for w, n in counts.items()]


def relax_pass(client: Client, *, device: str = "auto") -> Any:
    """Make a pass that replaces operators with their stored winners, and leaves those that have none.

    Run it before `LegalizeOps`. It lists the libraries used in the module's attribute `warmtune.libraries`.
    """
    _require_tuner("relax_pass")
    load_runtime()
    import tvm

    from tuner.models.compile import linking
    from warmtune._host import device_id
    from warmtune._runtime.detect import local_devices

    wanted = device_id(device)
    local = next((local for local in local_devices() if local.device.id == wanted), None)
    if local is None:
        raise NotTunedError(f"this host has no {wanted}, on which constant weights would be packed")

    def transform(module: Any, _context: Any) -> Any:
        @functools.cache
        def find(workload: Any) -> linking.Kernel | None:
            try:
                kernel = client.kernel(workload.model_dump(mode="json"), device=wanted)
            except NotTunedError:
                return None
            return linking.Kernel(kernel.library, kernel.schedule.workspace_bytes, kernel.schedule.packed_bytes)

        module, used = linking.link(module, find, functools.partial(linking.packed_now, local))
        earlier = module.attrs.get(_LIBRARIES, ()) if module.attrs else ()
        libraries = {str(kernel.library) for workload in used if (kernel := find(workload))}
        return module.with_attr(_LIBRARIES, sorted({*map(str, earlier), *libraries}))

    return tvm.transform.module_pass(transform, opt_level=0, name="ApplyWarmtuneWinners")


def register_library(library: str | os.PathLike[str]) -> None:
    """Let a module that `relax_pass` rewrote in another process call one of the libraries that it lists."""
    load_runtime()
    from warmtune._runtime.registry import register

    register(Path(library))


def _require_tuner(function: str) -> None:
    """Raise a clear error unless `import tuner` would find warmtune's own. It imports nothing."""
    ours = Path(__file__).resolve().parents[1] / "tuner"
    if not (ours / "models").is_dir():
        raise WarmtuneError(f"{function} needs warmtune's compiler: install warmtune in place of warmtune-client")
    found = importlib.util.find_spec("tuner")
    if found is not None and found.origin is not None and Path(found.origin).resolve().parent != ours:
        raise WarmtuneError(
            f"{function} needs warmtune's package `tuner`, which {found.origin} hides: rename that file"
        )
