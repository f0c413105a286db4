"""A winner as a function of arrays, which can be saved to a file and loaded from one."""

import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from warmtune import _kernel_file
from warmtune._errors import NotTunedError, WarmtuneError
from warmtune._files import write_atomically
from warmtune._records import Schedule

if TYPE_CHECKING:
    from warmtune._calls import Caller
    from warmtune._torch_calls import RepeatedCalls


class Kernel:
    """A tuned kernel, from `Client.kernel` or `warmtune.load`. Threads and streams may share it."""

    def __init__(self, caller: "Caller", packed: Any = None) -> None:
        self._caller = caller
        self._packed = packed if _torch_ops is None else _torch_ops.traceable(packed)
        self._repeats: RepeatedCalls | None = None

    @property
    def schedule(self) -> Schedule:
        """The stored winner that this kernel runs."""
        return self._caller.schedule

    @property
    def library(self) -> Path:
        """The path of its `.so`: in the client's cache, or a temporary file if the kernel came from `load`."""
        return self._caller.path

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Run on PyTorch, CuPy or NumPy arrays. On a GPU the work is queued on the current stream.

        The inputs come in the order of `schedule.signature["inputs"]`, without those that were bound. The result is the
        output, or a tuple if there are several, and `out` takes the same form.
        """
        if _torch_ops is not None and _torch_ops.is_traced(inputs):
            outputs = _torch_ops.run(self._caller, inputs, out, self._packed)
        elif _torch_ops is not None and out is None:
            outputs = self._run_as_before(inputs)
        else:
            outputs = self._caller.run(inputs, out, self._packed)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run_as_before(self, inputs: tuple[Any, ...]) -> list[Any]:
        """Check only the first call with each kind of PyTorch tensors, since checking takes longer than launching."""
        if self._repeats is None:
            from warmtune._torch_calls import RepeatedCalls

            self._repeats = RepeatedCalls(self._caller, self._packed)
        if (outputs := self._repeats.run(inputs)) is None:
            outputs = self._caller.run(inputs, None, self._packed)
            self._repeats.remember(inputs, outputs)
        return outputs

    def bind(self, weights: object, *more_weights: object) -> "Kernel":
        """Pack the constant inputs once, and give a kernel that holds them and is called without them."""
        arrays = (*weights, *more_weights) if isinstance(weights, tuple) else (weights, *more_weights)
        if _torch_ops is not None and _torch_ops.is_traced(arrays):
            return Kernel(self._caller, _torch_ops.pack(self._caller, arrays))
        return Kernel(self._caller, self._caller.pack(arrays))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the kernel, with its weights if it is bound, as one file that `warmtune.load` runs with no service."""
        try:
            write_atomically(Path(path).expanduser().resolve(), self._encode())
        except OSError as error:
            raise WarmtuneError(f"cannot write {os.fspath(path)}: {error.strerror}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_content, (self._encode(), "the pickled kernel")

    def __deepcopy__(self, _memo: object = None) -> Self:
        """A kernel never changes, so it is its own copy."""
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<warmtune.Kernel {self._caller.label} on {self.schedule.device}>"

    def _encode(self) -> bytes:
        from warmtune._arrays import library_of

        library = library_of(self._packed)
        packed = library.to_bytes(self._packed) if library else b""
        return _kernel_file.encode(_kernel_file.SavedKernel(self.schedule, self._caller.content, packed))


_torch_ops: ModuleType | None = None
"""The module `warmtune._torch_ops`, once a kernel has been opened in a process that has PyTorch."""


def open_kernel(schedule: Schedule, library: Path) -> Kernel:
    """Load a schedule's library."""
    global _torch_ops
    from warmtune._calls import Caller

    caller = Caller(schedule, library)
    # TVM's runtime has imported PyTorch by now, if it is installed. A compiler could not trace this import later.
    if sys.modules.get("torch"):
        from warmtune import _torch_ops as torch_ops

        torch_ops.register(caller)
        _torch_ops = torch_ops
    return Kernel(caller)


def load(path: str | os.PathLike[str], *, gpu: int | None = None) -> Kernel:
    """Load a kernel that `Kernel.save` wrote. The file holds native code, so load only files that you trust.

    `gpu` is CUDA's number for the GPU that gets a bound kernel's weights. The default is the first that can run it.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(len(_kernel_file.MAGIC))
            if content == _kernel_file.MAGIC:  # so that a huge file of another kind is not read
                content += file.read()
    except OSError as error:
        raise WarmtuneError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    return _from_content(content, os.fspath(path), gpu)


def _from_content(content: bytes, name: str, gpu: int | None = None) -> Kernel:
    """Load a saved kernel from memory. Pickles name this function, so it must keep its name and its module."""
    from warmtune._arrays import Place, from_bytes

    saved = _kernel_file.decode(content, name)
    folder = Path(tempfile.mkdtemp(prefix="warmtune-"))
    try:
        (folder / "kernel.so").write_bytes(saved.library)
        caller = open_kernel(saved.schedule, folder / "kernel.so")._caller
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(caller, shutil.rmtree, folder, ignore_errors=True)
    place = caller.places[0] if gpu is None else Place("cuda", gpu)
    if place not in caller.places:
        raise NotTunedError(f"{name} runs on {' or '.join(map(str, caller.places))}, not on {place}")
    if not saved.packed:
        return Kernel(caller)
    return Kernel(caller, from_bytes(saved.packed, caller.signature.prepare[-1], place, caller.signature.alignment))
