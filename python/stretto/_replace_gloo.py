"""Makes "gloo" mean Stretto, and says so wherever real Gloo runs nevertheless."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as bindings
from torch.distributed import distributed_c10d as c10d

from . import _register, _releases

_RECORDER_FUNCTIONS = (
    "_dump_fr_trace",
    "_dump_fr_trace_file",
    "_dump_fr_trace_json",
    "_reset_fr_trace",
)
# These use Gloo on behalf of a group of Stretto's: between hosts, and for PyTorch's debug checks.
_EXPECTED_MAKERS = ("stretto._hosts", c10d.__name__)


@functools.cache
def install() -> None:
    _register.register("gloo")
    _releases.send_gloo_to_its_plugin(
        lambda: _say_that_gloo_runs("PyTorch is set to use torchcomms")
    )
    if _releases.SELF_RECORDING_BACKENDS is not None:
        for name in _RECORDER_FUNCTIONS:
            setattr(bindings, name, _on_strettos_recorder(getattr(bindings, name)))
    if dist.is_gloo_available():
        _report_direct_use()


@functools.cache
def _say_that_gloo_runs(cause: str) -> None:
    print(f"stretto: real Gloo runs in spite of STRETTO_REPLACE_GLOO: {cause}", file=sys.stderr)


def _on_strettos_recorder(function: Callable[..., Any]) -> Callable[..., Any]:
    """Each backend has a flight recorder of its own, and these functions default to Gloo's."""

    def renamed(value: object) -> object:
        return "stretto" if value == "gloo" else value

    def call(*arguments: object, **keywords: object) -> Any:
        if not any(isinstance(argument, str) for argument in arguments):
            keywords["backend"] = renamed(keywords.get("backend", "gloo"))
        return function(*map(renamed, arguments), **keywords)

    return call


def _report_direct_use() -> None:
    construct = dist.ProcessGroupGloo.__init__

    def report(*arguments: Any, **keywords: Any) -> None:
        maker = sys._getframe(1).f_globals.get("__name__")
        if maker not in _EXPECTED_MAKERS:
            _say_that_gloo_runs(f"the module {maker} makes a ProcessGroupGloo itself")
        construct(*arguments, **keywords)

    dist.ProcessGroupGloo.__init__ = report  # type: ignore[method-assign]
