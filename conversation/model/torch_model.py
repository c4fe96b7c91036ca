"""The Llama family's forward pass over a packed batch, on the torch or the Triton kernels."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from conversation.kernels.operands import PAGE_TOKENS, Batch, Linear
from conversation.kernels.step import (
    Layout,
    Norm,
    Projection,
    Residual,
    Step,
    count_tiles,
    pack,
    unpack,
    upload,
)
from conversation.model.interface import Weights
from conversation.model.spec import ModelSpec


@dataclass(frozen=True)
class _Layer:
    projection: Projection
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class TorchModel:
    """A FusedModel. `kernels` is the module `kernels.reference` or `kernels.cuda`."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, device: torch.device, dtype: torch.dtype, kernels: ModuleType
    ) -> None:
        self.spec, self.device, self.dtype, self.kernels = spec, device, dtype, kernels
        self._rotations = torch.empty(0, device=device)  # every layer holds it, and `allocate` fills it
        self._layers = [self._layer(weights, f"model.layers.{n}") for n in range(spec.layers)]
        self._norm = self._read_norm(weights, "model.norm")
        self._table = weights.linear("model.embed_tokens")
        self._head = self._table if spec.tied_head else weights.linear("lm_head")
        self._cache: tuple[Tensor, ...] = ()
        self.spare_page = 0
        self.tile_tokens = max(1, kernels.tile_queries(device) * spec.kv_heads // spec.heads)
        self.page_bytes = spec.layers * PAGE_TOKENS * 2 * spec.kv_heads * spec.head_width * dtype.itemsize
        self.weight_bytes = self._head.weight.nbytes + sum(
            linear.weight.nbytes
            for layer in self._layers
            for linear in (layer.projection.qkv, layer.output, layer.gate_up, layer.down)
        )

    def _layer(self, weights: Weights, name: str) -> _Layer:
        head_gains = None
        if self.spec.qk_norm:
            head_gains = torch.stack([weights.tensor(f"{name}.self_attn.{x}_norm", self.dtype) for x in "qk"])
        qkv = weights.linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"))
        norm = self._read_norm(weights, f"{name}.input_layernorm")
        return _Layer(
            Projection(norm, qkv, head_gains, self._rotations),
            weights.linear(f"{name}.self_attn.o_proj"),
            self._read_norm(weights, f"{name}.post_attention_layernorm"),
            weights.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
            weights.linear(f"{name}.mlp.down_proj"),
        )

    def _read_norm(self, weights: Weights, name: str) -> Norm:
        return Norm(weights.tensor(name, self.dtype), self.spec.norm_eps)

    def allocate(self, pages: int, max_batch: int) -> None:
        self.spare_page = pages
        rotations = self.spec.rotations(pages * PAGE_TOKENS)
        self._rotations.resize_(rotations.shape).copy_(rotations)
        shape = (self.spec.layers, (pages + 1) * PAGE_TOKENS, 2, self.spec.kv_heads, self.spec.head_width)
        self._cache = torch.empty(shape, dtype=self.dtype, device=self.device).unbind()

    def forward(self, batch: Batch, sampled: Tensor | None = None) -> Tensor:
        tile_tokens = 1 if len(batch.tokens) == len(batch.page_table) else self.tile_tokens
        tiles = int(count_tiles(batch, tile_tokens).sum())
        layout = Layout(len(batch.tokens), len(batch.logit_rows), tiles, tile_tokens)
        packed = pack(batch, layout, self.spare_page)
        buffer = torch.empty(len(packed), dtype=torch.int32, device=self.device)
        upload(packed, buffer)
        return self.run(unpack(buffer, layout, batch), sampled)

    def run(self, step: Step, sampled: Tensor | None) -> Tensor:
        """The logits of an uploaded step. Nothing here waits for the device."""
        kernels, residual = self.kernels, Residual(self._embed(step.tokens, sampled))
        for layer, cache in zip(self._layers, self._cache, strict=True):
            queries = kernels.project(residual, layer.projection, cache, step)
            last = layer is self._layers[-1]
            if last and not len(step.logit_rows):
                return residual.values.new_empty(0, self.spec.vocab_size)
            attended = kernels.attend(queries, cache, step, self.spec.sliding_window)
            if last:  # every key is stored by now, so only the rows with logits go on
                attended = attended.index_select(0, step.logit_rows)
                residual = Residual(residual.values.index_select(0, step.logit_rows))
            kernels.add_linear(residual, attended, layer.output)
            kernels.add_linear(residual, kernels.swiglu(residual, layer.mlp_norm, layer.gate_up), layer.down)
        return kernels.logits(residual, self._norm, self._head)

    def _embed(self, tokens: Tensor, sampled: Tensor | None) -> Tensor:
        if sampled is not None and len(sampled):
            tokens = torch.where(tokens < 0, sampled.index_select(0, (~tokens).clamp_(min=0)), tokens)
        rows = self._table.weight.index_select(0, tokens)
        if self._table.scale is None:
            return rows.float()
        return rows * self._table.scale.index_select(0, tokens)[:, None]
