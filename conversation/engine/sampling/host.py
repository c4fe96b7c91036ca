"""Sampling on a CPU, in numpy: it sorts no whole vocabulary, and leaves torch's threads asleep."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conversation.engine.sampling.rows import Pick, Row
from conversation.types import LOWEST_LOGPROB, Sampling

Floats = NDArray[np.float32]

_NO_CHANCE = -110.0  # a score whose weight is 0 in fp32
_BLOCK = 256
_FEW_TO_SORT = 1024
_MOST_BISECTIONS = 12


class HostPicks:
    def __init__(self, logits: Tensor, rows: list[Row]) -> None:
        with np.errstate(all="ignore"):
            self._picks = [_pick(values, row) for values, row in zip(logits.numpy(), rows, strict=True)]

    @property
    def ids(self) -> Tensor:
        return torch.tensor([pick.id for pick in self._picks])

    def wait(self) -> list[Pick]:
        return self._picks


def _pick(logits: Floats, row: Row) -> Pick:
    edited = _edit(logits.copy(), row) if row.edits_logits else logits
    token = int(edited.argmax())  # a NaN counts as the largest
    if not math.isfinite(edited[token]):
        return Pick(token, finite=False)
    if row.draw is not None:
        token = _sample(edited - edited[token], row.sampling, row.draw)
    return Pick(token) if row.logprobs is None else _with_logprobs(token, logits, row.logprobs)


def _edit(logits: Floats, row: Row) -> Floats:
    if row.bias is not None:
        logits[row.bias.ids] += row.bias.amounts
    if row.repeated is not None:
        seen, penalty = logits[row.repeated], row.sampling.repetition_penalty
        logits[row.repeated] = np.where(seen < 0, seen * penalty, seen / penalty)
    if row.penalties is not None:
        logits[row.penalties.ids] += row.penalties.amounts
    if row.allowed is not None:
        logits[~row.allowed] = -np.inf
    return logits


class _Candidates:
    """The tokens that are still in the draw, by ascending id. The highest score is 0."""

    def __init__(self, scores: Floats) -> None:
        self.scores = np.maximum(scores, _NO_CHANCE, out=scores)
        self.weights = np.exp(scores)
        self._ids: NDArray[np.intp] | None = None

    def keep(self, staying: NDArray[np.bool_]) -> None:
        if np.count_nonzero(staying) > len(staying) // 8:  # too many for a copy to pay
            self.weights *= staying
            return
        kept = np.flatnonzero(staying)
        self.scores, self.weights = self.scores[kept], self.weights[kept]
        self._ids = kept if self._ids is None else self._ids[kept]

    def id_at(self, draw: float) -> int:
        """The token on which a draw falls. Finding its block first spares a long running sum."""
        blocks = np.add.reduceat(self.weights, np.arange(0, len(self.weights), _BLOCK))
        block, rest = _reach(blocks, draw * float(blocks.sum()))
        index = block * _BLOCK + _reach(self.weights[block * _BLOCK : (block + 1) * _BLOCK], rest)[0]
        return index if self._ids is None else int(self._ids[index])


def _sample(scores: Floats, sampling: Sampling, draw: float) -> int:
    scores /= np.float32(sampling.temperature)
    left = _Candidates(scores)
    if 0 < sampling.top_k < len(scores):
        left.keep(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k])
    if sampling.top_p < 1:
        total = float(left.weights.sum())
        # All the tokens below this floor together weigh less than what top_p leaves out.
        left.keep(left.weights >= (1 - sampling.top_p) * total / len(left.weights))
        left.keep(_nearest(-left.scores, left.weights, sampling.top_p * total))
    if sampling.min_p > 0:
        left.keep(left.weights >= sampling.min_p)
    if sampling.typical_p < 1:
        total = float(left.weights.sum())
        distances = left.scores - (left.scores * left.weights).sum() / total
        left.keep(_nearest(np.abs(distances, out=distances), left.weights, sampling.typical_p * total))
    return left.id_at(draw)


def _nearest(distances: Floats, weights: Floats, mass: float) -> NDArray[np.bool_]:
    """The fewest nearest tokens that weigh `mass`. Bisection finds the narrow band that needs sorting."""
    mass = min(mass, float(weights.sum()))  # rounding may have asked for more than there is
    low, high = -1.0, float(distances.max())
    below_low, below_high, weight_below = 0, len(distances), 0.0
    for _ in range(_MOST_BISECTIONS):
        if below_high - below_low <= _FEW_TO_SORT:
            break
        middle = (low + high) / 2
        near = distances <= middle
        if (weight := float((weights * near).sum())) >= mass and weight:
            high, below_high = middle, int(np.count_nonzero(near))
        else:
            low, below_low, weight_below = middle, int(np.count_nonzero(near)), weight
    band = np.flatnonzero((distances > low) & (distances <= high))
    band = band[distances[band].argsort()]
    last, _ = _reach(weights[band], mass - weight_below)
    return distances <= distances[band[last]]


def _reach(weights: Floats, mass: float) -> tuple[int, float]:
    """The index at which the running sum reaches `mass`, and the part of the mass that falls on it."""
    sums = weights.cumsum(dtype=np.float64)
    mass = min(max(mass, 1e-300), sums[-1])  # so that it never lands on a weight of 0
    index = int(sums.searchsorted(mass))
    return index, mass - (sums[index - 1] if index else 0.0)


def _with_logprobs(token: int, logits: Floats, alternatives: int) -> Pick:
    scores = logits - logits.max()
    normaliser = float(np.log(np.exp(scores).sum()))
    if not math.isfinite(normaliser):
        return Pick(token, finite=False)

    def logprob(index: int) -> float:
        return max(float(scores[index]) - normaliser, LOWEST_LOGPROB)

    count = min(alternatives, len(scores))
    best = np.argpartition(scores, -count)[-count:].tolist() if count else []
    best.sort(key=lambda index: (-scores[index], index))
    return Pick(token, True, logprob(token), tuple((index, logprob(index)) for index in best))
