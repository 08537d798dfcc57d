"""Seeded inputs for collectives, and an exact comparison of their results."""

import functools
import os

import torch
from ranks import is_forwarded
from torch.testing import assert_close

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

same = functools.partial(assert_close, rtol=0, atol=0, equal_nan=True)


def values(seed, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        drawn = torch.randn(shape, generator=generator, dtype=dtype)
        # Across hosts and in Gloo, sums are rounded in another order. Small halves never are.
        is_reordered = os.environ.get("STRETTO_PRETEND_HOSTS") or is_forwarded()
        needs_halves = is_reordered and not dtype.is_complex
        return drawn.mul(2).round().clamp(-5, 5).div(2) if needs_halves else drawn
    return torch.randint(2 if dtype == torch.bool else 100, shape, generator=generator).to(dtype)
