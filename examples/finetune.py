"""Fine-tunes a Hugging Face model on a text file, as a pipeline. Start it with torchrun."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from text_file import read_text

from stretto import pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the file to learn from")
    parser.add_argument("output", type=Path, help="the folder to save the model in")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schedule", default="zbv")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=64, help="the tokens of a sample")
    parser.add_argument("--samples", type=int, default=4, help="the samples of a step")
    options = parser.parse_args()
    if options.context < 2 or options.samples < 1:
        parser.error("give at least 2 for --context, and 1 for --samples")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        text = read_text(options.text, options.context).decode()
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    if len(tokens) < options.context:
        parser.exit(2, f"{options.text} has {len(tokens)} tokens, which is less than --context\n")
    windows = tokens.unfold(0, options.context, 1)

    dist.init_process_group("stretto")
    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):  # Each rank then reads only its own weights.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    pipe = pipeline.Pipeline.from_model(
        model, schedule=options.schedule, microbatches=options.samples
    )
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4, fused=True)

    generator = torch.Generator().manual_seed(0)  # All ranks draw the same samples.
    for step in range(1, options.steps + 1):
        ids = windows[torch.randint(len(windows), (options.samples,), generator=generator)]
        optimizer.zero_grad()
        loss = pipe.step(ids, ids)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    pipe.save_pretrained(options.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(options.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
