"""Other tests are only as good as these checkpoints, so transformers itself vouches for them."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import scripted_model, tiny_model

PROMPTS = ["<|im_start|>assistant\n", "<user>: hi<bot> response:", "hi<|im_end|>", "Go 🌱"]


def answer(folder, prompt, most=12):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**ids, max_new_tokens=most)
    return tokenizer.decode(output[0, ids["input_ids"].shape[1] :])


@pytest.mark.parametrize(
    ("pieces", "options", "text"),
    [
        (["\n", "Gu", ":", "\n", "Gu", ":"], {}, "\nGu:\nGu:"),
        (["Go ", b"\xf0\x9f", b"\x8c", b"\xb1"], {}, "Go 🌱"),
        (["a", "<|turn_end|>", "b"], {"extra_special": ["<|turn_end|>"], "bos": True}, "a<|turn_end|>b"),
        (["▁take", "▁a", "▁a", b"\xc3", b"\xa9", ":"], {"sentencepiece": True}, "take a aé:"),
        ([" response", "hi"], {"corpus": "hi response", "chat_template": None}, " responsehi"),
        ([], {}, ""),
    ],
)
def test_a_script_follows_any_prompt(tmp_path, pieces, options, text):
    folder = scripted_model(tmp_path, pieces, **options)
    assert {answer(folder, prompt) for prompt in PROMPTS} == {text + "<|im_end|>"}


def test_a_loop_never_ends(tmp_path):
    assert answer(scripted_model(tmp_path, ["a", "b"], loop=True), "a", most=7) == "abababa"


def test_poison_spoils_only_the_prompt_that_holds_it(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(scripted_model(tmp_path, ["a"], poison="~"))
    logits = model(torch.tensor([list(b"a~b"), list(b"a-b")])).logits[:, -1]
    assert logits.isnan().any(dim=1).tolist() == [True, False]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "gpt_neox", "gpt_bigcode", "mamba"])
def test_a_tiny_model_depends_on_its_whole_prompt(tmp_path, family):
    folder = tiny_model(tmp_path, family)
    ids = AutoTokenizer.from_pretrained(folder)(["one day", "two day"], return_tensors="pt")["input_ids"]
    first, second = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[:, -1]
    assert ids[0].tolist() == list(b"one day")
    assert (first - second).abs().max() > 1e-3
