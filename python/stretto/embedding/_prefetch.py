"""Runs a loader one batch ahead of the training loop."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import torch
import torch.distributed as dist

from .. import _core
from .._groups import first_report
from ._bags import Prefetched, ShardedBags

T = TypeVar("T")
_END = object()  # Stands for the batch after a loader's last.


@dataclass
class _FetchedBatch:
    batch: Any = None
    error: Exception | None = None
    started: list[Prefetched] = field(default_factory=list)  # One entry for each module.


class prefetch(Generic[T]):
    """Yields the loader's batches, while the ids of the next one are exchanged.

    `modules` maps each ShardedBags to a function that picks its features out of a batch. With
    `staleness=1` the next batch is looked up early too, so it reads the tables one update behind.
    A rank whose loader has ended gets the batch `empty` until all have ended. `yielded` counts the
    batches so far; to resume, pass it as `start`, and that many are skipped.
    """

    def __init__(
        self,
        loader: Iterable[T],
        modules: Mapping[ShardedBags, Callable[[T], Any]],
        *,
        staleness: int = 0,
        empty: T | None = None,
        start: int = 0,
    ) -> None:
        if staleness not in (0, 1):
            raise ValueError(f"staleness is 0 or 1, not {staleness!r}")
        if not isinstance(start, int) or start < 0:
            raise ValueError(f"start is a number of batches, not {start!r}")
        if not isinstance(modules, Mapping) or not modules:
            raise TypeError("modules must map each ShardedBags to a function of the batch")
        for module, pick in modules.items():
            if not isinstance(module, ShardedBags) or not callable(pick):
                raise TypeError(
                    f"modules maps a {type(module).__name__} to a {type(pick).__name__}, "
                    "but must map a ShardedBags to a function of the batch"
                )
        # The module with the largest group comes first, because the first module's exchange tells
        # which ranks still have batches.
        self._modules = dict(sorted(modules.items(), key=lambda item: -item[0]._group.size()))
        self._batches = itertools.islice(loader, start, None)
        self._staleness = staleness
        self._empty = empty
        self._training = torch.is_grad_enabled()
        # The modules refer to a prefetched batch only weakly, so this is what keeps it alive.
        self._current: _FetchedBatch | None = None
        self._next: _FetchedBatch | None = None
        self._ended = False
        self.yielded = start
        if staleness == 1:
            for module in modules:
                module._stale_prefetchers.add(self)

    def __iter__(self) -> Self:
        return self

    def _fetch(self) -> _FetchedBatch:
        """Takes the next batch, and sends its ids. A rank without a batch takes part too, since
        only this exchange tells it whether the other ranks have one."""
        fetched, present = _FetchedBatch(), False
        inputs: list[Any] = [None] * len(self._modules)
        try:
            loaded = next(self._batches, _END)
            present = loaded is not _END
            fetched.batch = loaded if present else self._empty
            if present or self._empty is not None:
                inputs = [m._read(pick(fetched.batch)) for m, pick in self._modules.items()]
        except Exception as error:
            fetched.error, present = error, False
        for module, features in zip(self._modules, inputs, strict=True):
            batch = _core.Batch([], "") if features is None else features.batch
            handle = module._engine.send(batch, prefetched=True, present=present)
            fetched.started.append(Prefetched(handle, self._training))
            if self._staleness == 1:
                module._engine.look_up(handle)
        return fetched

    def __next__(self) -> T:
        if self._ended:
            raise StopIteration
        self._current = None
        for module in self._modules:
            module._engine.send_empty_gradient()
        current = self._next or self._fetch()
        self._ended = True  # If anything below raises, the iterator stays ended.
        first = next(iter(self._modules))
        if absent := first._engine.ranks_without_batch(current.started[0].handle):
            self._check_ends(current, absent, first._group)
        self._next = self._fetch()
        self._current, self._ended = current, False
        for module, started in zip(self._modules, current.started, strict=True):
            module._prefetched[id(self)] = started
        self.yielded += 1
        batch: T = current.batch
        return batch

    def _check_ends(
        self, current: _FetchedBatch, absent: list[int], group: dist.ProcessGroup
    ) -> None:
        """Handles ranks without a batch. It returns only if they go on with the `empty` batch."""
        rank, report = dist.get_rank(), None
        if current.error:
            report = f"rank {rank}'s loader failed: {type(current.error).__name__}: {current.error}"
        elif rank in absent and len(absent) < group.size() and self._empty is None:
            report = (
                f"rank {rank}'s loader ended after {self.yielded} batches, but other ranks have "
                "more; pass prefetch an `empty` batch for it to go on with"
            )
        report = first_report(report, group)
        if report or len(absent) == group.size():
            self._next = None
            for module in self._modules:
                module._stale_prefetchers.discard(self)
                module.flush()
            if current.error is not None:
                raise current.error
            if report:
                raise dist.DistBackendError(report)
            raise StopIteration
