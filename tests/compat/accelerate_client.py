"""Trains with Accelerate: accelerate_client.py FOLDER default|stretto"""

import sys

import classifier
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object
from torch import nn
from torch.utils.data import DataLoader

if sys.argv[2] == "stretto":
    dist.init_process_group("stretto")
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model, data = classifier.make()
model, optimizer, train, test = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters(), lr=0.01),
    DataLoader(data, batch_size=8, shuffle=True),
    DataLoader(data, batch_size=16),
)
losses = []
for _ in range(2):
    for inputs, labels in train:
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(inputs), labels)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    accelerator.save_state(f"{sys.argv[1]}/state")
    accelerator.wait_for_everyone()
    accelerator.load_state(f"{sys.argv[1]}/state")

model.eval()
with torch.no_grad():
    outputs = torch.cat([accelerator.gather_for_metrics(model(inputs)) for inputs, _ in test])
classifier.report(
    losses,
    outputs,
    padded=accelerator.pad_across_processes(torch.ones(accelerator.process_index + 1)),
    objects=gather_object(broadcast_object_list([accelerator.process_index + 7])),
)
accelerator.end_training()
