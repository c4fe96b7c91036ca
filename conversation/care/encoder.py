"""Scores text with a small BERT. The forward pass is ours, since importing transformers' costs seconds."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn import functional

_MOST_TOKENS = 96


class Encoder:
    """Holds plain tensors and no state, so any thread may call it, in any grad mode.

    `head` has a low-rank correction (`down`, `up`) for the upper linear layers, and the `score` layer on top.
    """

    def __init__(self, folder: Path, head: Mapping[str, torch.Tensor]) -> None:
        self._head = head
        self._config = json.loads((folder / "config.json").read_bytes())
        self._weights = load_file(folder / "model.safetensors")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MOST_TOKENS)

    def score(self, texts: Sequence[str]) -> torch.Tensor:
        """The log-odds of risk for each text."""
        return self.embed(texts) @ self._head["score.weight"] + self._head["score.bias"]

    def embed(self, texts: Sequence[str]) -> torch.Tensor:
        """A unit vector for each text. The texts are packed end to end, so no work goes on padding."""
        ids = [self._tokenizer.encode(text).ids for text in texts]
        lengths = [len(row) for row in ids]
        hidden = self._inputs(ids)
        for layer in range(self._config["num_hidden_layers"]):
            hidden = self._layer(f"encoder.layer.{layer}", hidden, lengths)
        return functional.normalize(torch.stack([part.mean(0) for part in hidden.split(lengths)]))

    def _inputs(self, ids: list[list[int]]) -> torch.Tensor:
        words, places, kinds = (
            self._weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        summed = torch.cat([words[row] + places[: len(row)] for row in ids]) + kinds[0]
        return self._norm("embeddings", summed)

    def _layer(self, name: str, hidden: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        attended = self._linear(f"{name}.attention.output.dense", self._attend(name, hidden, lengths))
        hidden = self._norm(f"{name}.attention.output", hidden + attended)
        widened = functional.gelu(self._linear(f"{name}.intermediate.dense", hidden))
        return self._norm(f"{name}.output", hidden + self._linear(f"{name}.output.dense", widened))

    def _attend(self, name: str, hidden: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        shape = (1, len(hidden), self._config["num_attention_heads"], -1)
        queries, keys, values = (
            self._linear(f"{name}.attention.self.{part}", hidden)
            .view(shape)
            .transpose(1, 2)
            .split(lengths, 2)
            for part in ("query", "key", "value")
        )
        mixed = list(map(functional.scaled_dot_product_attention, queries, keys, values))
        return torch.cat(mixed, 2).transpose(1, 2).reshape(hidden.shape)

    def _linear(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        plain = functional.linear(hidden, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])
        if f"{name}.down" not in self._head:
            return plain
        return torch.addmm(plain, hidden @ self._head[f"{name}.down"], self._head[f"{name}.up"])

    def _norm(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        weight, bias = self._weights[f"{name}.LayerNorm.weight"], self._weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(hidden, weight.shape, weight, bias, self._config["layer_norm_eps"])
