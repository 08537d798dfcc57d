"""A job of 4 ranks that hangs, to try the doctor on. docs/doctor.md walks through it."""

import queue
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group("stretto")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
# The data does not divide evenly, so the last rank gets one batch less.
batches: queue.Queue[torch.Tensor] = queue.Queue()
for _ in range(dist.get_rank(), 39, 4):
    batches.put(torch.randn(512, 512))

for _ in range(10):
    activations = batches.get()
    time.sleep(0.02)
    dist.all_reduce(activations, group=mesh.get_group("tp"))
    time.sleep(0.04)
    dist.all_reduce(activations.sum(0), group=mesh.get_group("dp"))
dist.destroy_process_group()
