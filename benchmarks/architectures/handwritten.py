"""Models in plain PyTorch, which no table of module names could know."""

import torch
from torch import nn
from torch.nn import functional

from .case import ROWS, Recipe

_WIDTH, _HEADS, _VOCABULARY, _LENGTH = 32, 4, 101, 12


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.look, self.tell = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.widen, self.narrow = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x):
        rows, length, _ = x.shape
        fused = self.look(self.first(x)).view(rows, length, 3, _HEADS, -1)
        query, key, value = fused.permute(2, 0, 3, 1, 4)
        scores = query @ key.mT * query.shape[-1] ** -0.5
        is_later = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        mixed = scores.masked_fill(is_later, -torch.inf).softmax(-1) @ value
        x = x + self.tell(mixed.transpose(1, 2).flatten(2))
        gate, up = self.widen(self.second(x)).chunk(2, -1)
        return x + self.narrow(functional.silu(gate) * up)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Parameter(torch.randn(_VOCABULARY, _WIDTH) / 8)
        self.places = nn.Parameter(torch.randn(_LENGTH, _WIDTH) / 8)
        self.blocks = nn.Sequential(_Block(), _Block())

    def forward(self, ids):
        x = functional.embedding(ids, self.words) + self.places[: ids.shape[1]]
        return self.blocks(x) @ self.words.T


class TorchEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(_WIDTH, _HEADS, 2 * _WIDTH, dropout=0, batch_first=True)
        self.embed, self.head = nn.Embedding(_VOCABULARY, _WIDTH), nn.Linear(_WIDTH, _VOCABULARY)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids)))


def _ids(number):
    return torch.randint(_VOCABULARY, (ROWS, _LENGTH))


def _next_token(model, ids):
    return functional.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


RECIPES = {
    "handwritten-gpt": Recipe(Gpt, _ids, _next_token),
    "torch-encoder": Recipe(TorchEncoder, _ids, _next_token),
}
