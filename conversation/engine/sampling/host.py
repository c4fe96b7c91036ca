"""Sampling on a CPU, in numpy: it sorts no whole vocabulary, and leaves torch's threads asleep."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conversation.engine.sampling.rows import LOWEST_LOGPROB, Pick, Row
from conversation.types import Sampling

Floats = NDArray[np.float32]

_BLOCK = 256
_BINS_A_NAT = 32
_FARTHEST = 64.0  # nats; whatever lies further off shares the last bin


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
        scores = edited - edited[token]
        scores /= np.float32(row.sampling.temperature)
        ids, weights = _filter(scores, row.sampling)
        token = int(ids[_locate(weights, row.draw)])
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


def _filter(scores: Floats, sampling: Sampling) -> tuple[NDArray[np.intp], Floats]:
    """The ids that stay, ascending, and their weights. The highest score is 0."""
    if 0 < sampling.top_k < len(scores):
        ids = np.flatnonzero(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k])
        weights = np.exp(scores[ids])
    else:
        ids, weights = np.arange(len(scores)), np.exp(scores)
    if sampling.top_p < 1:
        kept = _nucleus(weights, sampling.top_p)
        ids, weights = ids[kept], weights[kept]
    if sampling.min_p > 0:
        kept = np.flatnonzero(weights >= sampling.min_p)
        ids, weights = ids[kept], weights[kept]
    if sampling.typical_p < 1:
        kept = _typical(weights, sampling.typical_p)
        ids, weights = ids[kept], weights[kept]
    return ids, weights


def _nucleus(weights: Floats, top_p: float) -> NDArray[np.intp]:
    total = float(weights.sum())
    # All the tokens below this floor together weigh less than what top_p leaves out.
    likely = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    weights = weights[likely]
    return likely[_nearest(-np.log(weights), weights, top_p * total)]


def _typical(weights: Floats, typical_p: float) -> NDArray[np.intp]:
    total = float(weights.sum())
    scores = np.log(np.maximum(weights, np.finfo(np.float32).tiny))
    distances = np.abs(scores - (scores * weights).sum() / total)
    return _nearest(distances, weights, typical_p * total)


def _nearest(distances: Floats, weights: Floats, mass: float) -> NDArray[np.intp]:
    """The fewest nearest tokens that weigh `mass`. A histogram finds the one bin that needs sorting."""
    bins = (np.minimum(distances, _FARTHEST) * _BINS_A_NAT).astype(np.intp)
    last_bin, rest = _reach(np.bincount(bins, weights), mass)
    edge = np.flatnonzero(bins == last_bin)
    edge = edge[distances[edge].argsort()]
    return np.flatnonzero(distances <= distances[edge[_reach(weights[edge], rest)[0]]])


def _locate(weights: Floats, draw: float) -> int:
    """The token on which a draw falls. Finding its block first spares a long running sum."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    block, rest = _reach(blocks, draw * float(blocks.sum()))
    return block * _BLOCK + _reach(weights[block * _BLOCK : (block + 1) * _BLOCK], rest)[0]


def _reach(weights: NDArray[np.number], mass: float) -> tuple[int, float]:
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
