"""A digest of the code that writes a kernel, so that editing one family leaves the others' cached binaries valid."""

import ast
import functools
import hashlib
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("tuner.kernels", "tuner.ops", "warmtune._runtime.dtypes")
"""Where the code that can shape a kernel lies."""


@functools.cache
def source_digest(module: str) -> str:
    """A digest of the module's source, and of every module in those packages that it imports, directly or not."""
    reached = [module]
    for name in reached:
        reached += [imported for imported in _imports(name) if imported not in reached]
    return hashlib.sha256(b"".join(_source(name) for name in sorted(reached))).hexdigest()


def _path(module: str) -> Path:
    return _ROOT / f"{module.replace('.', '/')}.py"


@functools.cache
def _source(module: str) -> bytes:
    return _path(module).read_bytes()


@functools.cache
def _imports(module: str) -> list[str]:
    """The modules that it imports. Packages are left out, since they only list their modules."""
    statements = [node for node in ast.parse(_source(module)).body if isinstance(node, ast.ImportFrom)]
    names = {name for s in statements for name in (f"{s.module}", *(f"{s.module}.{each.name}" for each in s.names))}
    return sorted(name for name in names if name.startswith(_PACKAGES) and _path(name).is_file())
