"""Finds, builds and loads the adapter: the extension compiled against the user's PyTorch."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch

from . import _compiler, _core, _prebuilt, _releases
from ._compiler import BuildError

_PACKAGE = Path(__file__).parent
_SOURCE = _PACKAGE / "_source"
_TORCH = Path(torch.__file__).parent
_MODULE = "_stretto_adapter"


@functools.cache
def _file_name() -> str:
    """The name has a hash of all that the binary depends on, but not of where it is installed."""
    digest = hashlib.sha256()
    for part in (
        _core.__version__,
        torch.__version__,
        _prebuilt.describe_build(_TORCH),
        sysconfig.get_config_var("EXT_SUFFIX"),
    ):
        digest.update(repr(part).encode())
    for file in sorted(_SOURCE.rglob("*.*")):
        digest.update(file.read_bytes())
    return f"adapter-{digest.hexdigest()[:24]}.so"


def _cache() -> Path:
    if chosen := os.environ.get("STRETTO_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "stretto"  # noqa: PTH111


def _exists(file: Path) -> bool:
    return os.access(file, os.R_OK)


@functools.cache
def _prebuilt_adapter() -> tuple[Path | None, str]:
    """The wheel's adapter, or else None and a remark for messages on why none fits."""
    try:
        return _prebuilt.find(torch.__version__, _TORCH), ""
    except _prebuilt.UnfitError as error:
        return None, f" ({error})" if str(error) else ""


def find() -> Path | None:
    prebuilt, _ = _prebuilt_adapter()
    if prebuilt is not None:
        return prebuilt
    return next(filter(_exists, (_PACKAGE / _file_name(), _cache() / _file_name())), None)


def _describe() -> str:
    _, remark = _prebuilt_adapter()
    return f"adapter for PyTorch {torch.__version__}{remark}"


def _build_in(folder: Path) -> Path:
    target = folder / _file_name()
    compiler = _compiler.find()
    if not torch.compiled_with_cxx11_abi():
        raise BuildError("this PyTorch was built with the C++ library's pre-C++11 ABI")
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _exists(target):  # Another rank has built it meanwhile.
            return target
        print(
            f"stretto: compiling the {_describe()} into {folder}; "
            "this happens once, and takes under a minute on two cores",
            file=sys.stderr,
            flush=True,
        )
        with tempfile.TemporaryDirectory(dir=folder, prefix=".building-") as scratch:
            built = Path(scratch) / target.name
            try:
                _compiler.build_adapter(compiler, _TORCH, _PACKAGE, built)
            except BuildError as error:
                raise BuildError(
                    f"{error}\nStretto supports PyTorch {_releases.SUPPORTED}."
                ) from None
            built.chmod(0o755)
            built.replace(target)
    finally:
        os.close(lock)
    return target


def build_ahead_of_time() -> Path:
    """`stretto build`: builds into STRETTO_CACHE if set, or else into the package if writable."""
    prebuilt, _ = _prebuilt_adapter()
    if prebuilt is not None:
        return prebuilt
    in_package = not os.environ.get("STRETTO_CACHE") and os.access(_PACKAGE, os.W_OK)
    folder = _PACKAGE if in_package else _cache()
    if _exists(folder / _file_name()):
        return folder / _file_name()
    try:
        return _build_in(folder)
    except OSError as error:
        raise BuildError(
            f"cannot write to {folder} ({error.strerror}); set STRETTO_CACHE"
        ) from None


def _build_on_first_use() -> Path:
    try:
        if not _cache().is_absolute() and not os.environ.get("STRETTO_CACHE"):
            raise BuildError("there is no home folder to keep it in")
        return _build_in(_cache())
    except OSError as error:
        problem = f"cannot write to {_cache()} ({error.strerror})"
    except BuildError as error:
        problem = str(error)
    raise BuildError(
        f"Stretto's {_describe()} is not built. Run `stretto build` where there is a C++ "
        f"compiler, such as when making the image. Here, {problem}"
    )


@functools.cache
def load() -> Any:
    file = find() or _build_on_first_use()
    spec = importlib.util.spec_from_file_location(_MODULE, file)
    if spec is None or spec.loader is None:
        raise BuildError(f"cannot load {file}")
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise BuildError(f"cannot load {file}; delete it to have it rebuilt: {error}") from None
    spec.loader.exec_module(module)
    return module
