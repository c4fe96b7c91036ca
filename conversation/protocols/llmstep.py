"""llmstep: suggests the next tactic of a Lean proof."""

from collections.abc import Sequence
from typing import Any

from conversation.protocols.call import Call, finite_logprob
from conversation.protocols.fields import Fields, as_text
from conversation.types import CompletionRequest, Decoding, Reply, Sampling

_TOP_K = 50
_NEW_TOKENS = 128


def speaks(payload: Any) -> bool:
    """llmstep shares `POST /` with the handler's payload."""
    return (
        isinstance(payload, dict)
        and "inputs" not in payload
        and bool({"tactic_state", "prefix"} & payload.keys())
    )


def parse(payload: Any, temperatures: Sequence[float], samples: int) -> Call:
    fields = Fields(payload)
    state, prefix = as_text(fields.value("tactic_state"), "tactic_state"), fields.text("prefix") or ""
    requests = [
        CompletionRequest(
            f"[GOAL]{state}[PROOFSTEP]{prefix}",
            Decoding(
                defaults=Sampling(temperature=temperature, top_k=_TOP_K),
                do_sample=True,
                max_new_tokens=_NEW_TOKENS,
                samples=samples if temperature > 0 else 1,
                logprobs=0,
            ),
        )
        for temperature in temperatures
    ]

    def render(replies: list[Reply]) -> dict[str, Any]:
        ranked = sorted(replies, key=lambda reply: sum(map(finite_logprob, reply.tokens)), reverse=True)
        return {"suggestions": list(dict.fromkeys(prefix + reply.text for reply in ranked))}

    return Call(requests, render)
