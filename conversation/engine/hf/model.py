"""One way to call any transformers model, whose arguments differ by family and by version."""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor

from conversation.engine.hf import caches
from conversation.engine.hf.caches import Layers

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
_PROBE_ROWS, _PROBE_TOKENS = 2, 7


class CausalModel:
    """A short trial run shows what kind of cache the model keeps."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._config = model.config.get_text_config()
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), "")
        self._rescales_at = _rope_rescales_at(self._config)
        self._recurrent = [module for module in model.modules() if hasattr(module, "recurrent_states")]
        self.keeps_cache = bool(self._cache_argument)
        self.can_batch = "state" not in self._arguments  # RWKV's decoding mixes up the rows of a batch
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(_last_position_only)

        with torch.inference_mode():
            trial = [[0] * _PROBE_TOKENS] * _PROBE_ROWS
            logits, self._example = self.forward(trial, None, 0, _PROBE_TOKENS)
        layers = caches.layers_of(self._example) or []
        self.device = logits.device
        self.vocab_size = logits.shape[1]
        self.keeps_cache = self._example is not None
        self.can_cut = caches.holds(layers, _PROBE_ROWS, _PROBE_TOKENS) and not self._rescales_at
        self.can_pad = self._takes_padding()
        self.token_bytes = self._most_token_bytes()
        if self.can_cut:
            self.token_bytes = caches.size_in_bytes(layers) // (_PROBE_ROWS * _PROBE_TOKENS)

    def forward(self, rows: list[list[int]], cache: Any, cached: int, longest: int = 0) -> tuple[Tensor, Any]:
        """The fp32 logits after each row, and the cache that holds the rows.

        Rows are padded on the left, and `cache` holds the first `cached` columns. None will ever grow past
        `longest` tokens.
        """
        width = max(map(len, rows))
        if cache is None or (self._rescales_at and cached <= self._rescales_at < width):
            cache, cached = self._new_cache(len(rows), longest), 0
        new = width - cached
        device = self._model.device
        ids = torch.tensor([[0] * (new - len(row)) + row[-new:] for row in rows], device=device)
        positions = torch.arange(width) - torch.tensor([[width - len(row)] for row in rows])
        offered = {
            "position_ids": positions[:, cached:].clamp(min=0).to(device),
            "cache_position": torch.arange(cached, width, device=device),
            "use_cache": self.keeps_cache,
            self._cache_argument: cache,
        }
        if "position_ids" in self._arguments:  # the others are never padded, and Mamba misreads a mask
            offered["attention_mask"] = (positions >= 0).long().to(device)
        inputs = {name: value for name, value in offered.items() if name in self._arguments}
        output = self._model(input_ids=ids, return_dict=True, **inputs)
        kept = next((output[name] for name in _CACHE_ARGUMENTS if name in output), None)
        return output.logits[:, -1].float(), kept

    def cache_of(self, layers: Layers) -> Any:
        return caches.cache_like(self._example, layers)

    def _most_token_bytes(self) -> int:
        """For a cache that we can't measure: as if every layer kept full-width keys and values."""
        layers, width = (getattr(self._config, key, 1) for key in ("num_hidden_layers", "hidden_size"))
        return 2 * layers * width * self._model.dtype.itemsize

    def _takes_padding(self) -> bool:
        """Padding needs positions to be told, and would leak into a recurrent state."""
        stateful = getattr(self._model, "_is_stateful", False)
        return "position_ids" in self._arguments and self.keeps_cache and not (stateful or self._rescales_at)

    def _new_cache(self, rows: int, longest: int) -> Any:
        """Most models make their own. On transformers 4, Gemma's kind would make one with no room to grow."""
        for module in self._recurrent:  # RecurrentGemma would start from the batch before
            module.recurrent_states = None
        hybrid = getattr(self._config, "cache_implementation", None) == "hybrid"
        if not (hybrid and hasattr(self._model, "_get_layer_device_map_for_cache_init")):
            return None
        return transformers.HybridCache(
            self._config,
            max_batch_size=rows,
            max_cache_len=longest,
            device=self._model.device,
            dtype=self._model.dtype,
            layer_device_map=self._model._get_layer_device_map_for_cache_init(),
        )


def _rope_rescales_at(config: Any) -> int | None:
    """The length past which LongRoPE turns every key anew, so that a cache from before is stale."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return None
    key = "original_max_position_embeddings"
    return getattr(config, key, None) or rope.get(key)


def _last_position_only(_head: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Does what `logits_to_keep` does, also for the models that lack it."""
    hidden, *rest = inputs
    return (hidden[:, -1:], *rest) if hidden.ndim == 3 else inputs
