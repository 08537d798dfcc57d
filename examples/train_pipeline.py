"""Trains the byte model as a pipeline. Start it with torchrun."""

import torch
import torch.distributed as dist
from byte_model import ByteModel, loss_of
from torch import Tensor
from train import CONTEXT, make_parser, train

from stretto import pipeline


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--schedule", default="zbv")
    parser.add_argument("--microbatches", type=int, default=4)
    options = parser.parse_args()
    dist.init_process_group(options.backend)

    mine = pipeline.stages(options.schedule)
    count = len(mine) * dist.get_world_size()
    torch.manual_seed(0)
    model = ByteModel(CONTEXT, layers=max(4, count))
    pipe = pipeline.Pipeline(
        {number: model.stage(number, count) for number in mine},
        schedule=options.schedule,
        microbatches=options.microbatches,
        loss_fn=loss_of,
    )
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-3, fused=True)

    def step(batch: Tensor) -> float:
        optimizer.zero_grad()
        loss = pipe.step(batch[:, :-1], batch[:, 1:])
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        return loss.item()

    train(step, samples=2 * options.microbatches, seed=0, options=options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
