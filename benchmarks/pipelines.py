"""Pipeline steps on 2 ranks: Stretto's schedules, PyTorch's on Gloo, and the computation alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from launch import run_as_ranks
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, schedules
from torch.nn import functional

from stretto import _adapter, _core, _timing, pipeline
from stretto._timing import Contender

LAYERS, WIDTH, MICROBATCHES, TOKENS = 8, 256, 4, 256
# Each with one of ours that places the stages as it does.
PYTORCH = {
    "GPipe": "gpipe",
    "1F1B": "gpipe",
    "LoopedBFS": "interleaved",
    "Interleaved1F1B": "interleaved",
    "InterleavedZeroBubble": "interleaved",
    "ZBVZeroBubble": "zbv",
    "DualPipeV": "zbv",
}


def layer(index: int) -> nn.Module:
    torch.manual_seed(index)
    return nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True)


def own_stages(kind: str) -> dict[int, nn.Module]:
    mine = pipeline.stages(kind)
    each = LAYERS // (2 * len(mine))
    return {s: nn.Sequential(*(layer(s * each + i) for i in range(each))) for s in mine}


def stepping(model: nn.Module, step: Callable[[], object]) -> Contender:
    def call(_: int) -> None:
        model.zero_grad()
        step()

    return Contender(call)


def alone(x: Tensor, target: Tensor) -> Contender:
    """This rank's half of the layers, with nothing to wait for."""
    (model,) = own_stages("gpipe").values()

    def step() -> None:
        for part, wanted in zip(x.split(1), target.split(1), strict=True):
            functional.mse_loss(model(part.detach().requires_grad_()), wanted).backward()

    return stepping(model, step)


def theirs(name: str, group: Any, x: Tensor, target: Tensor) -> tuple[nn.Module, Contender]:
    modules = own_stages(PYTORCH[name])
    cpu = torch.device("cpu")
    stages = [PipelineStage(m, s, 2 * len(modules), cpu, group=group) for s, m in modules.items()]
    kind: Any = schedules.get_schedule_class(name)
    schedule = kind(stages if len(stages) > 1 else stages[0], MICROBATCHES, functional.mse_loss)
    model = nn.ModuleList(modules.values())
    inputs = [x] * (0 in modules)
    return model, stepping(
        model, lambda: schedule.step(*inputs, target=target, return_outputs=False)
    )


def price_of_splitting(x: Tensor) -> None:
    block, gradient = layer(0), torch.randn_like(x)
    outputs: list[Tensor] = []

    def forward(_: int) -> None:
        outputs[:] = [block(x.detach().requires_grad_())]

    def split(_: int) -> None:
        _adapter.load().SplitBackward([outputs.pop()], [gradient]).finish()

    contenders = {
        "B": Contender(lambda _: outputs.pop().backward(gradient), forward),
        "I + W": Contender(split, forward),
    }
    whole, parts = _timing.compare(contenders, rounds=41, round_seconds=0.05).values()
    print(f"\none layer: B {whole * 1e3:.2f} ms, I + W {parts * 1e3:.2f} ms, {parts / whole:.3f}x")


def measure() -> None:
    _timing.join()
    gloo = dist.new_group(backend="gloo")
    torch.manual_seed(0)
    x, target = torch.randn(2, MICROBATCHES, TOKENS, WIDTH)
    price_of_splitting(x[:1])

    contenders, pipes = {"computation alone": alone(x, target)}, {}
    for kind in _core.SCHEDULE_KINDS:
        pipe = pipes[kind] = pipeline.Pipeline(
            own_stages(kind), schedule=kind, microbatches=MICROBATCHES, loss_fn=functional.mse_loss
        )
        contenders[kind] = stepping(pipe, lambda pipe=pipe: pipe.step(x, target))  # type: ignore[misc]
        for turn in range(3):
            contenders[kind].call(turn)
    pipes["auto"].replan(memory=4)
    for name, kind in PYTORCH.items():
        model, contenders[f"PyTorch {name}"] = theirs(name, gloo, x, target)
        contenders[f"PyTorch {name}"].call(0)
        for ours, other in zip(pipes[kind].parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, other.grad)

    seconds = _timing.compare(contenders, rounds=15, round_seconds=0.01)
    print(f"\n{'step':<32}{'ms':>8}{'/ alone':>9}{'simulated':>11}")
    for name, time in seconds.items():
        line = f"{name:<32}{time * 1e3:>8.1f}{time / seconds['computation alone']:>9.2f}"
        if name in pipes:
            figures = pipes[name].schedule.simulate(costs=pipes[name].measured_costs())
            line += f"{figures['makespan'] * 1e3:>11.1f}"
        print(line)


if __name__ == "__main__":
    run_as_ranks(measure)
