"""What every set of kernels works on."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAGE_TOKENS = 16
NO_WINDOW = 1 << 30  # longer than any sequence, and within the kernels' 32 bits
MOST_TAPS = 4  # of a convolution; a shorter filter is padded with zeros in front
NO_STATE = -1

Ints = NDArray[np.int32]


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # its approximation by tanh
    SIGMOID = 2


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`, with weights in floating point. Each subclass is another format."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs], fp32

    @classmethod
    def empty(cls, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> Self:
        """For arithmetic in `dtype`."""
        return cls(torch.empty(outputs, inputs, dtype=dtype, device=device))

    def fill(self, floats: Tensor) -> None:
        self.weight.copy_(floats)

    def widened(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)

    def rows(self, part: slice | Tensor) -> Self:
        """The layer that gives some of this one's outputs. A slice gives a view."""
        return replace(self, **{name: each[part] for name, each in vars(self).items() if each is not None})


@dataclass(frozen=True, kw_only=True)
class Int8Linear(Linear):
    """Weights within ±127 and a scale for each row, which is how bitsandbytes stores them too."""

    scale: Tensor  # [outputs], fp32

    @classmethod
    def empty(cls, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> Self:
        weight = torch.empty(outputs, inputs, dtype=torch.int8, device=device)
        return cls(weight, scale=torch.empty(outputs, dtype=torch.float32, device=device))

    @classmethod
    def rounded(cls, floats: Tensor) -> Self:
        linear = cls.empty(len(floats), floats.shape[1], floats.dtype, floats.device)
        linear.fill(floats.float())
        return linear

    def fill(self, floats: Tensor) -> None:
        self.scale.copy_(torch.maximum(floats.amax(1), -floats.amin(1)) / 127)
        self.weight.copy_((floats / self.scale.clamp_min(torch.finfo(torch.float32).tiny)[:, None]).round_())

    def widened(self, dtype: torch.dtype) -> Tensor:
        return torch.mul(self.weight, self.scale[:, None], out=torch.empty_like(self.weight, dtype=dtype))


class States(NamedTuple):
    """Which slots hold the recurrent layers' states. A sequence may overwrite the slot that it reads."""

    read: Ints  # [sequences]: the state before its first token here, or NO_STATE at the sequence's start
    write: Ints  # [tokens]: where the state after this token is kept, or NO_STATE

    @classmethod
    def in_place(cls, slots: Ints, starts: Ints, positions: Ints) -> "States":
        """Each sequence has one slot."""
        write = np.full(len(positions), NO_STATE, np.int32)
        write[starts[1:] - 1] = slots
        return cls(np.where(positions[starts[:-1]] > 0, slots, NO_STATE).astype(np.int32), write)


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, packed end to end. One shape serves prefill, decode and drafts.

    Token i is stored in slot `page_table[its sequence, positions[i] // 16] * 16 + positions[i] % 16` and
    attends to positions 0 to `positions[i]`. Every layer stores all its tokens before any of them attends.
    """

    tokens: Ints  # [tokens]; -1 - r stands for row r of the ids that the step before sampled
    positions: Ints  # [tokens], consecutive within a sequence
    starts: Ints  # [sequences + 1]: sequence s owns tokens starts[s] to starts[s + 1]
    page_table: Ints  # [sequences, width], padded with zeros
    logit_rows: Ints  # the tokens whose logits are wanted, ascending; may be empty
    states: States | None = None  # without them, recurrent layers start afresh and keep nothing
    lengths: Ints | None = None  # [sequences], with the tokens that later batches bring; LongRoPE asks

    @property
    def counts(self) -> Ints:
        """Each sequence's number of tokens."""
        return self.starts[1:] - self.starts[:-1]

    def rotary_rows(self, short_length: int | None) -> Ints:
        """Each token's row in a table of rotations, where LongRoPE's long rows follow its short ones."""
        if short_length is None:
            return self.positions
        lengths = self.positions[self.starts[1:] - 1] + 1 if self.lengths is None else self.lengths
        return self.positions + np.repeat(lengths > short_length, self.counts) * np.int32(short_length)

    def state_slots(self) -> States:
        nothing = (np.full(count, NO_STATE, np.int32) for count in (len(self.page_table), len(self.tokens)))
        return self.states or States(*nothing)
