"""starcoder.cpp's server: completes code."""

from typing import Any

from conversation.protocols.call import Call, Failure
from conversation.protocols.fields import Fields, as_text, read_sampling, read_stop
from conversation.settings import Limits
from conversation.types import CompletionRequest, Decoding, Sampling

_DEFAULTS = Sampling(temperature=0.9, top_k=40, top_p=0.9)
_NEW_TOKENS = 200


def parse(payload: Any, limits: Limits) -> Call:
    fields = Fields(payload)
    prompt = as_text(fields.value("prompt"), "prompt")
    asked = read_sampling(fields, ("top_k", "top_p", "seed"))
    if (temperature := fields.number("temp")) is not None:
        asked["temperature"] = temperature
    length = fields.integer("n_predict")
    decoding = Decoding(
        asked,
        _DEFAULTS,
        do_sample=True,
        max_new_tokens=length or _NEW_TOKENS,
        stop=read_stop(fields, limits, "stop_sequence"),
    )
    requests = [] if length == 0 else [CompletionRequest(prompt, decoding, keep_stop=True)]
    return Call(requests, lambda replies: {"text": prompt + "".join(reply.text for reply in replies)})


def error(failure: Failure) -> tuple[int, str]:
    """Its clients know 400 as the one failure. The key and the queue are ours, and keep their own codes."""
    return 400 if failure.kind in ("too_large", "fault") else failure.status, failure.message
