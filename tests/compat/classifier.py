"""The task that each framework's client trains, and the report that it leaves for the test."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset


def make():
    torch.manual_seed(0)
    x = torch.randn(203, 16)
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))
    return model, TensorDataset(x, x[:, :4].argmax(1))


def report(losses, outputs, **more):
    backend = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__
    if dist.get_rank() == 0:
        result = {"backend": backend, "losses": losses, "outputs": outputs, **more}
        torch.save(result, f"{sys.argv[1]}/result.pt")
