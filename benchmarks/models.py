"""A Llama under Pipeline.from_model: the time of a step, and the memory that it takes."""

import ctypes
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from launch import run_as_ranks
from memory import MIB, allocated_bytes, status
from pipelines import stepping

from stretto import _timing
from stretto.pipeline import Pipeline
from stretto.pipeline._step import Step


def llama(width: int, layers: int, vocabulary: int) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
    )
    return transformers.LlamaForCausalLM(config)


def speed() -> None:
    microbatches, ids = 16, torch.randint(3072, (16, 256), generator=torch.manual_seed(0))
    whole = llama(256, 11, 3072)

    # The whole model on half of the microbatches is a rank's share of the work, with no waiting.
    def computation_alone() -> None:
        for row in ids[: microbatches // 2].split(1):
            whole(input_ids=row, labels=row, use_cache=False).loss.backward()

    def step_of(pipe: Pipeline) -> Callable[[], object]:
        return lambda: pipe.step(ids, ids)

    contenders = {"computation alone": stepping(whole, computation_alone)}
    expected = whole(input_ids=ids, labels=ids).loss.detach()
    for kind in ("1f1b", "zb-h1", "zbv", "v-half", "dualpipev"):
        pipe = Pipeline.from_model(llama(256, 11, 3072), schedule=kind, microbatches=microbatches)
        torch.testing.assert_close(pipe.step(ids, ids), expected)
        contenders[kind] = stepping(pipe, step_of(pipe))
    seconds = _timing.compare(contenders, rounds=5, round_seconds=0.01)
    print(f"\n{'step':<20}{'ms':>8}{'/ alone':>9}")
    for name, time in seconds.items():
        print(f"{name:<20}{time * 1e3:>8.1f}{time / seconds['computation alone']:>9.2f}")


def loading() -> None:
    def load(width: int) -> tuple[float, float, float]:
        with tempfile.TemporaryDirectory() as own_folder:
            folders = [own_folder]
            if dist.get_rank() == 0:
                llama(width, 8, 4096).save_pretrained(own_folder)
            dist.broadcast_object_list(folders)
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(
                    transformers.AutoConfig.from_pretrained(folders[0])
                )
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak.
            before = status("VmRSS")
            pipe = Pipeline.from_model(model)
            peak = status("VmHWM") - before
        share, layer = (
            sum(p.nbytes for p in m.parameters()) for m in (pipe, model.model.layers[0])
        )
        return peak, share / MIB, layer / MIB

    load(64)  # Imports what loading needs.
    peak, share, layer = load(1024)
    print(
        f"\nloading: a rank's share is {share:.0f} MiB, and a layer {layer:.0f} MiB; "
        f"the peak is at most {_timing.slowest(peak - share):.0f} MiB above the share"
    )


def activations() -> None:
    """The simulator is given what one F allocates, and the share of that which W frees."""
    ranks, compute = dist.get_world_size(), Step.compute
    ids = torch.zeros(4 * ranks * 8, 128, dtype=torch.long)
    changes: dict[str, list[int]] = defaultdict(list)
    levels = []

    def measured(step: Step, stage: int, kind: str, *arguments: Any) -> Any:
        before = allocated_bytes()
        result = compute(step, stage, kind, *arguments)
        levels.append(allocated_bytes())
        changes[kind].append(levels[-1] - before)
        return result

    for kind in ("zbv", "v-half", "v-min"):
        pipe = Pipeline.from_model(llama(64, 4 * ranks, 64), schedule=kind, microbatches=4 * ranks)
        pipe.step(ids, ids)
        changes.clear()
        levels.clear()
        with mock.patch.object(Step, "compute", measured):
            before = allocated_bytes()
            pipe.step(ids, ids)
        unit = statistics.mean(changes["F"])
        kept = min(-statistics.mean(changes["W"]) / unit, 1)
        units = pipe.schedule.simulate(weight_memory=kept)["peak_memory_by_rank"][dist.get_rank()]
        peak, simulated = map(_timing.slowest, (max(levels) - before, units * unit))
        print(
            f"activations, {kind} on {ranks} ranks: {peak / MIB:.0f} MiB, simulated "
            f"{simulated / MIB:.0f} MiB ({peak / simulated:.2f}x)"
        )


PARTS = {"speed": speed, "loading": loading, "activations": activations}


def measure() -> None:
    _timing.join()
    transformers.logging.disable_progress_bar()
    PARTS[sys.argv[1]]()


if __name__ == "__main__":
    for part, ranks in [("loading", 2), ("activations", 2), ("activations", 4), ("speed", 2)]:
        run_as_ranks(measure, part, ranks=ranks)
