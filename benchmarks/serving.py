"""DeepSpeed's shared-memory all-reduce against Stretto's, alone and in its tensor parallelism."""

import os
from collections.abc import Callable
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.comm.torch import build_shm_op
from launch import run_as_ranks

import stretto
from stretto import _timing, _units
from stretto._timing import Contender

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 12


def compare_all_reduces(dtype: torch.dtype, size: int) -> None:
    x = torch.empty(size // dtype.itemsize, dtype=dtype)
    ways: dict[str, Callable[[int], object]] = {
        "DeepSpeed": lambda _: torch.ops.deepspeed.inference_all_reduce_(x),
        "Stretto": lambda _: stretto.all_reduce(x, out=x),
    }
    for name, way in ways.items():
        x.fill_(dist.get_rank() + 1)
        way(0)
        if not x.eq(3).all():
            raise RuntimeError(f"{name} gave a wrong result at {size} bytes of {dtype}")
    contenders = {name: Contender(way, lambda _: x.fill_(1)) for name, way in ways.items()}
    theirs, ours = _timing.compare(contenders, rounds=15, round_seconds=0.01).values()
    print(
        f"{dtype!s:<16}{_units.size_text(size):>9}{theirs * 1e6:>12.1f}{ours * 1e6:>12.1f}"
        f"{theirs / ours:>9.2f}x"
    )


def compare_inference() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer("The fastest way to add two vectors is", return_tensors="pt")
    engine = deepspeed.init_inference(model, tensor_parallel={"tp_size": 2}, dtype=torch.float32)

    # The model's only communication is through this function.
    def generating_with(all_reduce: Callable[..., object]) -> Callable[[int], list[int]]:
        def generate(_: int) -> list[int]:
            deepspeed.comm.inference_all_reduce = all_reduce
            limits = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
            return list(engine.module.generate(**prompt, **limits, do_sample=False)[0].tolist())

        return generate

    gloo = dist.new_group(backend="gloo")
    ways = {
        "Gloo": generating_with(lambda x, group: deepspeed.comm.all_reduce(x, group=gloo)),
        "DeepSpeed's kernel": generating_with(deepspeed.comm.inference_all_reduce),
        "Stretto": generating_with(deepspeed.comm.all_reduce),
    }
    tokens = {name: way(0) for name, way in ways.items()}
    if any(each != tokens["Gloo"] for each in tokens.values()):
        raise RuntimeError(f"the tokens differ: {tokens}")
    seconds = _timing.compare({name: Contender(way) for name, way in ways.items()}, rounds=9)
    print(f"\n{MODEL} on 2 ranks, tokens a second")
    for name, time in seconds.items():
        print(f"{name:<20}{TOKENS / time:>8.1f}")


def measure() -> None:
    # DeepSpeed names its shared memory after the address and the port, and never removes it.
    job = f"stretto-benchmark-{os.getppid()}"
    os.environ.update(LOCAL_SIZE="2", LOCAL_RANK=os.environ["RANK"], MASTER_ADDR=job)
    _timing.join()
    deepspeed.init_distributed(dist_backend="stretto")
    dist.barrier()
    for file in Path("/dev/shm").glob(f"deepspeed_*_{job}_*"):
        file.unlink(missing_ok=True)
    print(f"\n{'all-reduce, microseconds':<25}{'DeepSpeed':>12}{'Stretto':>12}")
    for dtype in (torch.float32, torch.bfloat16):
        for size in (1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20):
            compare_all_reduces(dtype, size)
    compare_inference()


if __name__ == "__main__":
    build_shm_op()  # The ranks would otherwise both compile it.
    run_as_ranks(measure)
