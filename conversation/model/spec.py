"""The shape of a Llama-family model, and the allowlist that admits a config to the fused engine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from conversation.errors import ModelError

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "llama3")


class UnsupportedModelError(ModelError):
    """The fused engine can't run this model, though transformers may. The message is the reason."""


@dataclass(frozen=True)
class ModelSpec:
    """All that the forward pass needs to know. Biases come with the weights."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    vocab_size: int
    context_length: int
    norm_eps: float = 1e-5
    qk_norm: bool = False
    tied_head: bool = False
    sliding_window: int | None = None  # a token attends to this many positions, its own included
    rope: Mapping[str, Any] = field(default_factory=lambda: {"rope_type": "default", "rope_theta": 10_000.0})

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, by its name in a checkpoint less `.weight`."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }
        if self.qk_norm:
            layer |= {"self_attn.q_norm": (self.head_width,), "self_attn.k_norm": (self.head_width,)}
        shapes = {
            f"model.layers.{n}.{name}": shape for n in range(self.layers) for name, shape in layer.items()
        }
        shapes |= {"model.embed_tokens": (self.vocab_size, self.width), "model.norm": (self.width,)}
        return shapes if self.tied_head else shapes | {"lm_head": (self.vocab_size, self.width)}

    def rotations(self, cache_tokens: int) -> Tensor:
        """[positions, head_width] in fp32: cosines, then sines, as far as a cache of this size reaches."""
        exponents = torch.arange(0, self.head_width, 2).float() / self.head_width
        frequencies = 1.0 / self.rope["rope_theta"] ** exponents
        if self.rope["rope_type"] == "linear":
            frequencies /= self.rope["factor"]
        elif self.rope["rope_type"] == "llama3":
            low, high = self.rope["low_freq_factor"], self.rope["high_freq_factor"]
            turns = self.rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            unscaled = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies *= unscaled + (1 - unscaled) / self.rope["factor"]
        angles = torch.outer(torch.arange(min(self.context_length, cache_tokens)).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


def spec_from_config(config: Any) -> ModelSpec:
    """Reads a transformers config of either major version. Raises UnsupportedModelError."""
    values = config.to_dict()
    _admit(values)
    heads = values["num_attention_heads"]
    head_width = values.get("head_dim") or values["hidden_size"] // heads
    if head_width % 2:
        raise UnsupportedModelError("its attention heads have an odd width")
    return ModelSpec(
        layers=values["num_hidden_layers"],
        width=values["hidden_size"],
        mlp_width=values["intermediate_size"],
        heads=heads,
        kv_heads=values.get("num_key_value_heads") or heads,
        head_width=head_width,
        vocab_size=values["vocab_size"],
        context_length=values["max_position_embeddings"],
        norm_eps=values["rms_norm_eps"],
        qk_norm=values["model_type"] == "qwen3",
        tied_head=bool(values.get("tie_word_embeddings")),
        sliding_window=values.get("sliding_window") if values["model_type"] == "mistral" else None,
        rope=_rope(values),
    )


def _admit(values: Mapping[str, Any]) -> None:
    if values.get("model_type") not in _FAMILIES:
        raise UnsupportedModelError(f"its type, {values.get('model_type')}, is not of the Llama family")
    if "AutoModelForCausalLM" in (values.get("auto_map") or {}):
        raise UnsupportedModelError("it comes with its own code")
    if values.get("hidden_act") != "silu":
        raise UnsupportedModelError(f"its activation is {values.get('hidden_act')}")
    if values.get("use_sliding_window"):
        raise UnsupportedModelError("only some of its layers have a sliding window")
    saved = values.get("quantization_config")
    if saved and not saved.get("load_in_8bit"):
        raise UnsupportedModelError("it is quantised in another way than bitsandbytes' 8-bit")


def _rope(values: Mapping[str, Any]) -> dict[str, Any]:
    # transformers 5 gathers under rope_parameters what 4 keeps in rope_theta and rope_scaling.
    rope = {"rope_theta": values.get("rope_theta", 10_000.0)}
    rope |= values.get("rope_parameters") or values.get("rope_scaling") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    if rope["rope_type"] not in _ROPE_TYPES:
        raise UnsupportedModelError(f"its RoPE scaling is {rope['rope_type']}")
    if (rope.get("partial_rotary_factor") or values.get("partial_rotary_factor") or 1.0) != 1.0:
        raise UnsupportedModelError("it rotates only part of each head")
    return rope
