"""Trains with DeepSpeed's ZeRO stages 1 to 3: deepspeed_client.py FOLDER default|stretto"""

import sys

import classifier
import deepspeed
import torch
from torch import nn


def train(stage):
    model, data = classifier.make()
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
        training_data=data,
        config={
            "train_micro_batch_size_per_gpu": 8,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 500},
        },
    )
    losses = []
    for _ in range(4):
        total = 0
        for inputs, labels in loader:
            loss = nn.functional.cross_entropy(engine(inputs), labels)
            engine.backward(loss)
            engine.step()
            total += loss.item()
        losses.append(total)
    engine.eval()
    with torch.no_grad():
        return losses, engine(data.tensors[0])


if sys.argv[2] == "stretto":
    deepspeed.init_distributed(dist_backend="stretto")
classifier.report(*train(3), stage_1=train(1), stage_2=train(2))
torch.distributed.destroy_process_group()
