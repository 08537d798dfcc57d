"""A pipeline of `nn.Module` stages."""

import contextlib
import functools
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _core
from .._groups import device_for_numbers, first_report, group_or_world
from . import _entry, _keywords, _setup
from ._clipping import clip_by_norm
from ._comm import StageComm
from ._costs import gather_costs
from ._device import DeviceStageComm, DeviceTimer
from ._gradients import Gradients
from ._schedule import Schedule, native_costs
from ._stage import Stage
from ._step import LOSS_DTYPES, Batch, Step
from ._tied import make_ties
from ._wrapped import make_stage, refuse_shared_parameters

if TYPE_CHECKING:
    from ._from_model import ModelPipeline

ScheduleLike = str | os.PathLike[str] | Schedule


def _resolve(schedule: ScheduleLike, ranks: int, microbatches: int, each: int | None) -> Schedule:
    """Builds or reads the schedule. `each` is the number of stages on each rank, if known."""
    if isinstance(schedule, str):
        if schedule.lower().endswith(".csv"):
            raise ValueError(f"{schedule!r} is not a kind; pass a file as a pathlib.Path")
        each = each if schedule.lower() in ("interleaved", "auto") else None
        return Schedule.build(
            schedule, ranks=ranks, microbatches=microbatches, stages_per_rank=each
        )
    if not isinstance(schedule, Schedule):
        schedule = Schedule.read(schedule)
    if schedule._native.ranks != ranks:
        raise ValueError(f"the schedule has {schedule._native.ranks} ranks, but the group {ranks}")
    return schedule


def checked_schedule(
    schedule: ScheduleLike, ranks: int, microbatches: int | None, each: int | None
) -> Schedule:
    if microbatches is None and isinstance(schedule, str):
        _resolve(schedule, ranks, 1, None)  # An unknown kind is reported first.
        raise ValueError(f"the schedule {schedule!r} needs a number of microbatches")
    if not isinstance(microbatches, int | None):
        raise TypeError(f"microbatches must be an integer, not {microbatches!r}")
    schedule = _resolve(schedule, ranks, microbatches or 0, each)
    if microbatches not in (None, planned := schedule._native.microbatches):
        raise ValueError(f"the schedule has {planned} microbatches, not {microbatches}")
    return schedule


def stages(schedule: ScheduleLike, *, group: dist.ProcessGroup | None = None) -> list[int]:
    """The numbers of this rank's stages."""
    group = group_or_world(group)
    return _resolve(schedule, group.size(), 1, None)._native.stages_of(group.rank())


class Pipeline(nn.Module):
    """This rank's stages, and the schedule that runs them. Every method is collective.

    A stage's keys in `state_dict` start with its number, so a checkpoint fits any placement.
    """

    def __init__(
        self,
        stages: Mapping[int, nn.Module],
        *,
        schedule: ScheduleLike = "1f1b",
        microbatches: int | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        tied: Sequence[Mapping[int, str]] | None = None,
        group: dist.ProcessGroup | None = None,
        replicas: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self._group = group = group_or_world(group)
        replicas = None if replicas is None else group_or_world(replicas)
        with _setup.checked_on_all_ranks(group, replicas) as config:
            schedule = self._checked_schedule(schedule, microbatches, stages)
            self._register(stages)
            tensors = (*self.parameters(), *self.buffers())
            self._device = next((t.device for t in tensors), device_for_numbers(group))
            self._on_device = self._device.type != "cpu"
            self._stages = {
                n: make_stage(stages[n], replicas, self._device) for n in sorted(stages)
            }
            self._use(schedule)
            config.describe(schedule, self._stages, tied or ())

            native = self._schedule._native
            # The partial keeps nn.Module from registering the function as a submodule.
            self._loss_fn = loss_fn and functools.partial(loss_fn)
            loss_parameters = []
            if isinstance(loss_fn, nn.Module) and native.stages - 1 in stages:
                loss_parameters = list(loss_fn.parameters())
                if loss_parameters:
                    self.add_module("loss_fn", loss_fn)
            self._stage_to_rank = [0] * native.stages
            for rank in range(native.ranks):
                for number in native.stages_of(rank):
                    self._stage_to_rank[number] = rank
            refuse_shared_parameters(self._stages)
        self._ties = make_ties(
            tied or (), self._stages, self._stage_to_rank, group, config.placements
        )
        self._gradients = Gradients(self._stages, self._ties, loss_parameters)
        self._keywords = config.keywords
        # Training and evaluation send payloads of different sizes, which each comm remembers.
        self._evaluation_comm, self._training_comm = self._make_comm(), self._make_comm()
        if replicas is not None:
            plain = [stage.module for stage in self._stages.values() if not stage.is_wrapped]
            if loss_parameters:
                plain.append(self.get_submodule("loss_fn"))
            _setup.copy_first_replica(plain, replicas)
        for tie in self._ties:
            tie.copy_first()

    @staticmethod
    def from_model(
        model: nn.Module,
        *,
        schedule: ScheduleLike = "zbv",
        microbatches: int | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        group: dist.ProcessGroup | None = None,
        replicas: dist.ProcessGroup | None = None,
    ) -> "ModelPipeline":
        """Cuts a Transformers causal language model, or an `nn.Sequential`, into balanced stages.

        Parameters keep the model's own names. A kind of schedule gets 8 microbatches by default.
        """
        from ._from_model import ModelPipeline

        if microbatches is None and isinstance(schedule, str):
            microbatches = 8
        with torch.inference_mode(False):  # The cut is checked with autograd.
            return ModelPipeline(model, schedule, microbatches, loss_fn, group, replicas)

    def _register(self, stages: Mapping[int, nn.Module]) -> None:
        """Makes the stages' parameters and buffers those of this module."""
        for number in sorted(stages):
            self.add_module(str(number), stages[number])

    def _checked_schedule(
        self, schedule: ScheduleLike, microbatches: int | None, stages: Mapping[int, nn.Module]
    ) -> Schedule:
        if not isinstance(stages, Mapping):
            raise TypeError(f"stages must map numbers to modules, not be a {type(stages).__name__}")
        schedule = checked_schedule(schedule, self._group.size(), microbatches, len(stages) or None)
        native = schedule._native
        mine = native.stages_of(self._group.rank())
        if set(stages) != set(mine):
            raise ValueError(f"the schedule gives this rank the stages {mine}, not {list(stages)}")
        return schedule

    def _make_comm(self) -> StageComm:
        if self._on_device:
            return DeviceStageComm(self._group, self._device)
        return StageComm(self._group)

    def _use(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._executor = _core.Executor(schedule._native, self._group.rank(), self._on_device)

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    def step(self, x: Any = None, target: Any = None, **keywords: Any) -> Tensor:
        """Adds the whole batch's gradients to `.grad`, and returns its loss on every rank.

        Only the first stage's rank needs `x`, and only the last one's `target`.
        """
        with torch.enable_grad():
            loss: Tensor = self._run(self._agreed_batch("step", x, target, keywords))
        return loss

    def evaluate(self, x: Any = None, target: Any = None, **keywords: Any) -> Any:
        """Runs forward only. Returns the loss on every rank or, with no target, the outputs on the
        last stage's rank and None on the others."""
        with torch.no_grad():
            return self._run(self._agreed_batch("evaluate", x, target, keywords))

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError("a Pipeline is not called; use its step or evaluate")

    def _any_stage(self) -> Stage:
        """All of a rank's stages have the same replicas, so any of them can answer for those."""
        return next(iter(self._stages.values()))

    def _enter(self, method: str, numbers: Sequence[int] = (0, 0, 0)) -> list[int]:
        return _entry.enter(method, self._group, self._evaluation_comm, self._any_stage(), numbers)

    def _needs(self, keyword: str, can_be_sent: bool) -> bool:
        """Whether this rank must get a keyword that only other ranks were given.

        A value that cannot be sent, such as a logger, is needed only by a stage that names it,
        since one that takes `**kwargs` may well have no use for it.
        """
        stages = self._stages.values()
        return any(s.takes(keyword) if can_be_sent else keyword in s.keywords for s in stages)

    def _agreed_batch(self, method: str, x: Any, target: Any, keywords: dict[str, Any]) -> Batch:
        """Enters the method on all ranks, and passes on the keywords that some ranks lack."""
        names = zlib.crc32(" ".join(_keywords.given_names(keywords)).encode())
        has_target = target is not None and len(self._stage_to_rank) - 1 in self._stages
        highest, negated_lowest, any_target = self._enter(method, (names, -names, has_target))
        batch = Batch(x, target, keywords, has_target=bool(any_target))
        if highest != -negated_lowest:
            try:
                batch.keywords = _keywords.with_missing_keywords(
                    keywords, self._needs, self._group, self._device
                )
            except ValueError as error:
                batch.error = error
        return batch

    def _run(self, batch: Batch) -> Any:
        native, training = self._schedule._native, torch.is_grad_enabled()
        comm = self._training_comm if training else self._evaluation_comm
        timer = DeviceTimer(self._device) if self._on_device and training else None
        step = Step(
            self._stages,
            native.stages - 1,
            native.microbatches,
            self._loss_fn,
            batch,
            self._gradients,
            timer,
        )
        unknown = sorted(batch.keywords.keys() - self._keywords)
        if unknown and "**" not in self._keywords:
            step.error = step.error or TypeError(
                f"no stage's forward takes the keyword {unknown[0]!r}"
            )
        first = next(self.parameters(), None)
        if first is not None and first.device != self._device:
            step.error = step.error or ValueError(
                f"the pipeline was made on {self._device}, but its stages are now on "
                f"{first.device}; move them before you make it"
            )
        with contextlib.ExitStack() as stack:
            for stage in self._stages.values():
                stack.enter_context(stage.running())
            if training:
                stack.enter_context(self._gradients.collecting())
            self._executor.run(step, comm, not training)
            error_in_transfer = comm.take_error()
            step.error = step.error or error_in_transfer
            if training:
                error_in_ties = self._gradients.reduce_rest()
                step.error = step.error or error_in_ties
            loss = self._reduce_loss_or_raise(step)
        if timer is not None:
            timer.report_to(self._executor)
        step.pass_on_input_gradients()
        return step.outputs() if loss is None else loss

    def _all_groups(self) -> list[dist.ProcessGroup]:
        return [self._group, *self._any_stage().groups]

    def _reduce_loss_or_raise(self, step: Step) -> Tensor | None:
        """Returns the loss, or raises on all ranks if the step failed on any."""
        # One all-reduce counts the failures, and spreads the loss, which only the last stage's rank
        # has. Its dtype travels as the index plus one, so zero means no loss.
        own = [0.0, 0.0, 0]
        if step.loss_dtype is not None:
            own = [step.total_loss(), step.count, 1 + LOSS_DTYPES.index(step.loss_dtype)]
        sums = torch.tensor(
            [step.error is not None, *own], dtype=torch.float64, device=self._device
        )
        dist.all_reduce(sums, group=self._group)
        failures, total, count, dtype = sums.tolist()
        failures, total = self._any_stage().sum_over_replicas([failures, total])
        if failures == 0:
            if dtype == 0:
                return None
            loss = total / count if count > 0 else 0.0
            return torch.tensor(loss, dtype=LOSS_DTYPES[int(dtype) - 1], device=self._device)
        error, report = step.error, None
        if error is not None:
            report = f"rank {dist.get_rank()} failed{step.where}: {type(error).__name__}: {error}"
        report = first_report(report, *self._all_groups())
        if error is None:
            raise dist.DistBackendError(f"pipeline: {report}")
        error.add_note(f"The pipeline's rank {dist.get_rank()} failed{step.where}.")
        raise error

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Steps inside it leave the reduction over replicas to the next step outside."""
        before, self._gradients.syncing = self._gradients.syncing, False
        try:
            yield
        finally:
            self._gradients.syncing = before

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_` on the unsplit model. Returns the norm before."""
        norm_type = float(norm_type)
        if not norm_type > 0:
            raise ValueError(f"norm_type must be above 0, not {norm_type}")
        self._enter("clip_grad_norm_")
        parameters = list(self.parameters())
        return clip_by_norm(
            parameters, self._ties, max_norm, norm_type, group=self._group, device=self._device
        )

    def measured_costs(self) -> list[tuple[float, float, float, float]]:
        """Each stage's F, I, W and C in seconds, from the last steps; the same on every rank."""
        self._enter("measured_costs")
        return self._measured_costs()

    def _measured_costs(self) -> list[tuple[float, float, float, float]]:
        return gather_costs(
            self._executor,
            self._stage_to_rank,
            self._training_comm,
            self._all_groups(),
            self._device,
        )

    def replan(
        self, *, memory: float | None = None, weight_memory: float = _core.WEIGHT_MEMORY
    ) -> Schedule:
        """Switches to the `auto` schedule for the measured costs, and returns it."""
        native = self._schedule._native
        down = list(range(native.ranks))
        if self._stage_to_rank not in (down, down + down[::-1]):
            raise ValueError(
                "replan needs stage r, and no other, on each rank r, or the two stages of a V"
            )
        self._enter("replan")
        costs = native_costs(self._measured_costs(), weight_memory)
        size = (native.ranks, native.microbatches, native.stages // native.ranks)
        planned = _core.build_schedule("auto", *size, costs, memory, step_barrier=True)
        self._use(Schedule._of(planned))
        return self._schedule
