"""Faults that other servers have had, through both engines and over HTTP, streamed and not."""

import pytest

from tests.support.checkpoints import scripted_model
from tests.support.servers import BODIES, HELLO, events, live_server
from tests.support.vocabulary import BOS, CHATML

pytestmark = pytest.mark.parametrize("engine", ["fused", "transformers"])

THINKING = CHATML.replace("assistant\n'", "assistant\n<think>\n'")
REPLIES = {
    "stop leaks": (["Rest", " well.", "\n", "Gu", "est", ":"], {}, {"stop": "\nGuest:"}, "Rest well.", ""),
    "stop left in": (["Done.", "##", "x"], {}, {"stop": "##"}, "Done.", ""),
    "special stop": (
        ["A.", "<|turn_end|>", "B."],
        {"extra_special": ["<|turn_end|>"]},
        {"stop": "<|turn_end|>"},
        "A.",
        "",
    ),
    "speaks for the user": ([" Start", " small.", "\n", "<", "user", ">", ":"], {}, {}, "Start small.", ""),
    "held back until the end": ([" Keep", " it", " <"], {}, {}, "Keep it <", ""),
    "split character": (["Go ", b"\xf0\x9f", b"\x8c", b"\xb1"], {}, {}, "Go 🌱", ""),
    "line separators": (["a\u2028b\x85c\n\ndata: d"], {}, {}, "a\u2028b\x85c\n\ndata: d", ""),
    "template thinks": (
        ["Tired.", "</th", "ink>", "Rest."],
        {"chat_template": THINKING},
        {},
        "Rest.",
        "Tired.",
    ),
    "stop in reasoning": (
        ["<think>", "User:", " is tired", "</think>", "Sleep."],
        {},
        {},
        "Sleep.",
        "User: is tired",
    ),
}


@pytest.mark.parametrize("case", REPLIES)
def test_the_joined_stream_is_the_whole_reply(tmp_path, engine, case):
    pieces, model, asked, reply, reasoning = REPLIES[case]
    with live_server(scripted_model(tmp_path, pieces, **model), engine=engine) as server:
        body = {"messages": HELLO, **asked}
        (choice,) = server.post("/v1/chat/completions", json=body).json()["choices"]
        chunks = events(server.post("/v1/chat/completions", json=body | {"stream": True}))[:-1]
        tokens = events(server.post("/", json={"inputs": HELLO, "parameters": asked, "stream": True}))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert (choice["message"]["content"], choice["finish_reason"]) == (reply, "stop")
    assert "".join(delta.get("content", "") for delta in deltas) == reply
    assert "".join(event["token"]["text"] for event in tokens if not event["token"]["special"]) == reply
    assert tokens[-1]["generated_text"] == reply
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == reasoning
    assert choice["message"].get("reasoning_content", "") == tokens[-1].get("reasoning", "") == reasoning


def test_spaces_and_one_bos_on_every_route(tmp_path, engine):
    model = {"sentencepiece": True, "bos": True, "chat_template": "{{ bos_token }}" + CHATML}
    with live_server(
        scripted_model(tmp_path, ["▁take", "▁a", "▁bre", "ath"], **model), engine=engine
    ) as server:
        answers = {route: server.post(route, json=body) for route, body in BODIES.items()}
        server.post("/", json={"tactic_state": "x", "prefix": ""})
        server.get("/?q=Hello")
        server.post("/generate", json={"inputs": f"{BOS}Hello"})
        bos = server.chat.tokenize("")[0][0]
    assert [list(job.prompt).count(bos) for job in server.jobs] == [1] * (len(BODIES) + 12)
    assert answers["/"].json()[0]["generated_text"] == "take a breath"
    assert answers["/generate"].json()["generated_text"] == " take a breath"
    assert (
        "".join(event["token"]["text"] for event in events(answers["/generate_stream"])) == " take a breath"
    )


def test_a_huge_max_tokens_ends_at_the_context(tmp_path, engine):
    folder = scripted_model(tmp_path, [" on"], loop=True, context=256)
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    with live_server(folder, engine=engine, persona="none") as server:
        answer = server.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 4096}).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 256)
    assert answer["conversation"]["dropped_turns"] == 0
