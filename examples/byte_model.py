"""A small transformer that predicts the next byte of a text."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Embedding(nn.Module):
    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))

    def forward(self, text: Tensor) -> Tensor:
        x: Tensor = self.bytes(text) + self.positions
        return x


class ByteModel(nn.Sequential):
    def __init__(self, context: int, width: int = 192, layers: int = 4, heads: int = 6) -> None:
        super().__init__(
            Embedding(context, width),
            *(Block(width, heads) for _ in range(layers)),
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256)),
        )

    def stage(self, number: int, count: int) -> nn.Sequential:
        """An equal share of the blocks. The first stage also embeds, and the last predicts."""
        cuts = [0, *(1 + (len(self) - 2) * i // count for i in range(1, count)), len(self)]
        return nn.Sequential(*list(self)[cuts[number] : cuts[number + 1]])


def loss_of(logits: Tensor, following: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), following.flatten())
