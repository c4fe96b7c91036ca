"""What a sampler is told about each row of logits, and what it answers."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from conversation.types import Sampling

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


class Offsets(NamedTuple):
    """Amounts to add to the logits of some tokens, each named once."""

    ids: NDArray[np.int64]
    amounts: NDArray[np.float32]


@dataclass(slots=True)
class Row:
    """One choice of a token. Bias, repetition, penalties and `allowed` apply in that order."""

    sampling: Sampling
    draw: float | None = None  # in [0, 1); None takes the likeliest token
    bias: Offsets | None = None
    repeated: NDArray[np.int64] | None = None
    penalties: Offsets | None = None
    allowed: NDArray[np.bool_] | None = None
    logprobs: int | None = None

    @property
    def edits_logits(self) -> bool:
        return not (self.bias is self.repeated is self.penalties is self.allowed is None)


GREEDY = Row(Sampling())


class Pick(NamedTuple):
    id: int
    finite: bool = True
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Picks(Protocol):
    """The choices of one step, which the device may still be making."""

    @property
    def ids(self) -> Tensor:
        """One for each row, on the device."""

    def wait(self) -> list[Pick]: ...


def is_greedy(sampling: Sampling) -> bool:
    """Whether these settings leave room for the likeliest token only."""
    return sampling.temperature < 1e-5 or sampling.top_k == 1 or sampling.top_p < 1e-6


def within_fp32(sampling: Sampling) -> Sampling:
    """More extreme values than these choose no differently, but would overflow."""
    return replace(
        sampling,
        temperature=min(sampling.temperature, 1e9),
        repetition_penalty=min(max(sampling.repetition_penalty, 1e-9), 1e9),
    )


def draw(seed: int, index: int) -> float:
    """Number `index` of a seed's SplitMix64 stream, in [0, 1) and exact in fp32.

    It has no state, so neither neighbours in a batch nor rejected drafts can change a reply.
    """
    return (_mix(_start(seed) + (index + 1) * _GOLDEN) >> 40) / 2**24


def _mix(bits: int) -> int:
    bits &= _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


_start = lru_cache(1024)(_mix)
