"""What the model emits against what the caller gets, through both engines, streamed and not."""

import json

import pytest

from conversation import EngineError, InputError
from conversation.types import CompletionRequest, Decoding
from tests.support.checkpoints import scripted_model
from tests.support.dialogues import stream
from tests.support.vocabulary import CHATML

THINKS = CHATML + "<think>\n"
SPLIT = [b"Go ", b"\xf0\x9f", b"\x8c", b"\xb1"]
CASES = {
    "stop in pieces": (
        ["Rest", " well.", "\n", "Gu", "est", ":", "x"],
        {"stop": "\nGuest:"},
        {},
        "Rest well.",
        6,
    ),
    "stop left out": (["Done.", "##", "x"], {"stop_sequences": ["##"]}, {}, "Done.", 2),
    "special stop": (
        ["A", "<|turn_end|>", "x"],
        {"stop": "<|turn_end|>"},
        {"extra_special": ["<|turn_end|>"]},
        "A",
        2,
    ),
    "other special": (["A", "<|turn_end|>", "x"], {}, {"extra_special": ["<|turn_end|>"]}, "Ax", "eos_token"),
    "template's turn": (["A", "<|im_start|>", "user"], {}, {}, "A", 2),
    "marker": (
        [" Start", " small.", "\n", "<", "user", ">", ":", "x"],
        {},
        {"added": ["user"]},
        "Start small.",
        7,
    ),
    "no marker": ([" Keep it", " <", " 5 min."], {}, {}, "Keep it < 5 min.", "eos_token"),
    "no label": (["Power", "User:", " on"], {}, {}, "PowerUser: on", "eos_token"),
    "no name": (
        ["Plan,", " Robin:", " rest."],
        {"user_name": "Robin"},
        {},
        "Plan, Robin: rest.",
        "eos_token",
    ),
    "name": (["Rest.", "\nRob", "in:", " ok"], {"user_name": "Robin"}, {}, "Rest.", 3),
    "own label": (["Assist", "ant:", " Rest."], {}, {"chat_template": None}, "Rest.", "eos_token"),
    "split character": (SPLIT, {}, {}, "Go 🌱", "eos_token"),
    "limit in a character": (SPLIT, {"max_new_tokens": 3}, {}, "Go", "length"),
    "spaces": ([" take", " a", " bre", "ath"], {}, {"sentencepiece": True}, "take a breath", "eos_token"),
    "opened reasoning": (
        ["Tired.", "</th", "ink>", "Rest."],
        {},
        {"chat_template": THINKS},
        "Rest.",
        "eos_token",
    ),
    "stop in reasoning": (
        ["<think>", "User:", " is tired", "</think>", "Sleep."],
        {"stop": "tired"},
        {"extra_special": ["<think>", "</think>"]},
        "Sleep.",
        "eos_token",
    ),
}
REASONING = {"opened reasoning": "Tired.", "stop in reasoning": "User: is tired"}


@pytest.mark.parametrize("case", CASES)
def test_the_reply_is_cut_right(scripted, engine, case):
    """An ending that is a number is a stop, reached at that token."""
    pieces, parameters, model, text, ending = CASES[case]
    handler = scripted(pieces, {"engine": engine}, **model)
    payload = {"inputs": "I typed <bot> response: hello", "parameters": parameters}
    (result,), (deltas, reply) = handler(payload), stream(handler, payload)
    assert result["generated_text"] == reply.text == "".join(delta.text for delta in deltas) == text
    assert result.get("reasoning") == REASONING.get(case)
    assert "".join(delta.reasoning for delta in deltas) == REASONING.get(case, "")
    assert result["debug_info"].startswith(f"{engine} int8 ")
    assert len(deltas) == result["details"]["generated_tokens"]
    assert not any("\ufffd" in delta.token.text for delta in deltas)
    if isinstance(ending, int):
        assert (result["details"]["finish_reason"], len(deltas)) == ("stop_sequence", ending)
    else:
        assert result["details"]["finish_reason"] == ending


def test_text_is_streamed_as_soon_as_it_is_certain(scripted):
    deltas, _ = stream(scripted(["Rest", " well", "\nUs", "ually"]), "Hi")
    assert [delta.text for delta in deltas] == ["Rest", " well", "", "\nUsually", ""]


def test_a_reply_ends_at_any_end_token(tmp_path, scripted):
    folder = scripted_model(tmp_path / "0", ["A", "<|done|>", "x"], extra_special=["<|done|>"])
    done = json.loads((folder / "tokenizer.json").read_text())["added_tokens"][-1]["id"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [done]}))
    (result,) = scripted(["A", "<|done|>", "x"], extra_special=["<|done|>"])("Hi")
    assert (result["generated_text"], result["details"]["finish_reason"]) == ("A", "eos_token")


def test_a_huge_max_new_tokens_ends_at_the_context(scripted, engine):
    handler = scripted(["a"], {"engine": engine, "persona": "none"}, context=256, loop=True)
    (result,) = handler({"inputs": "x" * 41, "parameters": {"max_new_tokens": 4096}})
    assert (result["usage"]["prompt_tokens"], result["usage"]["completion_tokens"]) == (60, 196)
    assert result["details"]["finish_reason"] == "length"


def test_nan_logits_are_an_error_and_the_next_call_works(scripted, engine):
    handler = scripted(["ok"], {"engine": engine, "quantization": "none"}, poison="~")
    with pytest.raises(EngineError, match="float"):
        handler({"inputs": ["fine", "~"]})
    assert handler("fine")[0]["generated_text"] == "ok"


class TestRaw:
    def complete(self, handler, prompt, stop=(), **options):
        return handler._chat.start([CompletionRequest(prompt, Decoding(stop=stop), **options)]).replies()[0]

    def test_spaces_labels_and_reasoning_stay(self, scripted, engine):
        pieces = [" take", " a", " bre", "ath", "\nUser:", "<think>", "#", "# x"]
        handler = scripted(pieces, {"engine": engine}, sentencepiece=True)
        assert self.complete(handler, "Now").text == "".join(pieces)
        assert self.complete(handler, "Now", ("\n",)).text == " take a breath"
        assert self.complete(handler, "Now", ("##",), keep_stop=True).text.endswith("<think>##")

    def test_control_tokens_are_real_and_there_is_one_bos(self, scripted):
        handler = scripted(["x"], bos=True)
        prompts = ["<s>a", "a", "<|im_start|>a", "", (5, 6)]
        assert [self.complete(handler, prompt).usage.prompt_tokens for prompt in prompts] == [2, 2, 3, 1, 2]

    def test_a_prompt_past_the_context_is_refused_unless_truncated(self, scripted):
        handler = scripted(["x"], context=64)
        assert self.complete(handler, "a" * 63).finish_reason == "length"
        assert self.complete(handler, "a" * 8_000_000, truncate=10).usage.prompt_tokens == 10
        for prompt in ("a" * 64, "a" * 8_000_000, (5,) * 64):
            with pytest.raises(InputError, match="context of 64"):
                self.complete(handler, prompt)


@pytest.mark.parametrize(
    "shape",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": {"const": "<think>. User: <bot>"}},
            }
        },
        {"grammar": {"type": "json", "value": {"const": "<think>. User: <bot>"}}},
        {"grammar": {"type": "regex", "value": '"<think>\\. User: <bot>"'}},
    ],
)
def test_constrained_text_is_left_unaltered(random_handler, shape):
    (result,) = random_handler({"inputs": "Hi", "parameters": {"max_new_tokens": 200, **shape}})
    assert json.loads(result["generated_text"]) == "<think>. User: <bot>"


@pytest.mark.parametrize("pieces", [["<bot>", " response:", " Rest."], [" Rest.", "<bot>", " Run."]])
def test_a_marker_that_is_a_special_token_counts_like_a_plain_one(scripted, pieces):
    handler = scripted(pieces, chat_template=None, extra_special=["<bot>"])
    assert handler.generate_response("Hi") == "Rest."
