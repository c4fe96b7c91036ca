"""Takes transformers' KV caches apart and puts them together, whichever version made them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

Layers = list[tuple[Tensor, ...]]
"""Each layer's keys and values, with rows in the first dimension and positions in the last but one."""


def layers_of(cache: Any) -> Layers | None:
    """None for a cache that can't be cut back, as with a sliding window or a recurrent state."""
    if isinstance(cache, tuple | list):
        return [tuple(layer) if isinstance(layer, tuple | list) else (layer,) for layer in cache]
    if type(cache) is not DynamicCache:
        return None
    if not hasattr(cache, "layers"):
        return list(zip(cache.key_cache, cache.value_cache, strict=True))
    if any(type(layer).__name__ != "DynamicLayer" for layer in cache.layers):
        return None
    return [(layer.keys, layer.values) for layer in cache.layers]


def holds(layers: Layers, rows: int, positions: int) -> bool:
    """Whether these really have the layout of `Layers`. A model's own code may use any other."""
    return bool(layers) and all(
        isinstance(part, Tensor) and part.ndim > 2 and (len(part), part.shape[-2]) == (rows, positions)
        for layer in layers
        for part in layer
    )


def cache_like(example: Any, layers: Layers) -> Any:
    if isinstance(example, tuple | list):
        return tuple(layer[0] if isinstance(example[0], Tensor) else layer for layer in layers)
    cache = DynamicCache()
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache


def cut(layers: Layers, rows: slice | list[int], positions: slice) -> Layers:
    """A view for a slice of rows, and a copy for a list of them."""
    return [tuple(part[..., positions, :][rows] for part in layer) for layer in layers]


def stack(rows: list[Layers]) -> Layers:
    """Rows of any lengths as one batch, padded on the left."""
    width = max(row[0][0].shape[-2] for row in rows)

    def padded(parts: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([pad(part, (0, 0, width - part.shape[-2], 0)) for part in parts])

    return [tuple(map(padded, zip(*layer, strict=True))) for layer in zip(*rows, strict=True)]


def size_in_bytes(layers: Layers) -> int:
    return sum(part.nbytes for layer in layers for part in layer)
