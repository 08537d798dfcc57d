"""Generates text with a Hugging Face model, split by tensor parallelism. Start it with torchrun.

GPT-2 is split by a DTensor plan. Any other model needs a plan of its own in Transformers, and
numbers of heads that the ranks divide.
"""

import argparse
import json
import os
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def as_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """GPT-2 keeps its matrices transposed, in a module that DTensor's plans do not know."""
    layer = nn.Linear(weight.size(0), weight.size(1), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.T.contiguous()), nn.Parameter(bias)
    return layer


def split_gpt2(model: Any, ranks: int) -> None:
    mesh = init_device_mesh("cpu", (ranks,))
    # Reorders the fused projection, so that each rank's share holds its queries, keys and values.
    order = torch.arange(3 * model.config.n_embd).view(3, ranks, -1).transpose(0, 1).flatten()
    plan = {"attn.c_attn": ColwiseParallel(), "attn.c_proj": RowwiseParallel()}
    plan |= {"mlp.c_fc": ColwiseParallel(), "mlp.c_proj": RowwiseParallel()}
    for block in model.transformer.h:
        for name in plan:
            old = block.get_submodule(name)
            columns = order if name == "attn.c_attn" else slice(None)
            block.set_submodule(name, as_linear(old.weight[:, columns], old.bias[columns]))
        block.attn.split_size //= ranks
        parallelize_module(block, mesh, plan)


def load(name: str, ranks: int) -> Any:
    config = transformers.AutoConfig.from_pretrained(name)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks:
        raise ValueError(f"{name} has {heads} key heads, which {ranks} ranks cannot share equally")
    is_gpt2 = config.model_type == "gpt2"
    split = transformers.DistributedConfig(tp_size=ranks) if ranks > 1 and not is_gpt2 else None
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, distributed_config=split
    )
    if ranks > 1 and is_gpt2:
        split_gpt2(model, ranks)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The fastest way to add two vectors is")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--backend", default="stretto")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("give a prompt, and at least 1 for --tokens")
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group(options.backend)
    try:
        model = load(options.model, ranks)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt")

    def generate(count: int) -> list[int]:
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        made = model.generate(**prompt, **limits, do_sample=False, pad_token_id=0)
        return list(made[0].tolist())

    generate(2)  # Warms up.
    start = time.perf_counter()
    tokens = generate(options.tokens)
    rate = options.tokens / (time.perf_counter() - start)
    if ranks == 1 or dist.get_rank() == 0:
        text = f"{tokenizer.decode(tokens)}\n\n{rate:.1f} tokens a second"
        print(json.dumps({"tokens": tokens, "tokens_per_second": rate}) if options.json else text)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
