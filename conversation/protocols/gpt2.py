"""The GPT-2 demo server: continues the text in a query string."""

from collections.abc import Mapping

from conversation.protocols.call import Call
from conversation.protocols.fields import Fields, read_sampling
from conversation.types import CompletionRequest, Decoding, Sampling

_DEFAULTS = Sampling(temperature=1.0, top_k=40)


def parse(query: Mapping[str, str], context_length: int) -> Call:
    fields = Fields({name: value for name, value in query.items() if value})
    prompt = fields.text("q")
    if prompt is None:
        return Call([], lambda _: {})
    length = fields.integer("length", low=1, high=context_length)
    asked = read_sampling(fields, ("top_k", "temperature", "seed"))
    sent = asked if length is None else {"length": length, **asked}
    decoding = Decoding(asked, _DEFAULTS, do_sample=True, max_new_tokens=length or context_length // 2)
    return Call(
        [CompletionRequest(prompt, decoding)],
        lambda replies: {"q": prompt, "output": prompt + replies[0].text, **sent},
    )
