import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from conversation.dialogue.formats import MarkersFormat
from conversation.dialogue.reply import Detokenizer, ReplyReader, ReplyText, chat_rules, raw_rules
from conversation.dialogue.vocabulary import Vocabulary
from conversation.model.files import find_model
from conversation.types import Script
from tests.support.checkpoints import scripted_model


@pytest.fixture(scope="module", params=[False, True], ids=["bytes", "sentencepiece"])
def vocabulary(request, tmp_path_factory):
    folder = scripted_model(tmp_path_factory.mktemp("model"), ["x"], sentencepiece=request.param)
    return Vocabulary(find_model(str(folder)).load_tokenizer())


def rules_for(vocabulary, stops=(), prompt="", **script):
    return chat_rules(stops, Script(name="Nova", **script), "Robin", MarkersFormat(vocabulary), prompt)


def read(rules, pieces):
    text, answer, reasoning = ReplyText(rules), "", ""
    for index, piece in enumerate(pieces):
        said, thought = text.feed(piece, last=index == len(pieces) - 1)
        answer, reasoning = answer + said, reasoning + thought
        if text.stopped:
            break
    return answer, reasoning, text.stopped


@pytest.mark.parametrize(
    ("generated", "reply"),
    [
        (" Rest.<bot> response: more", "Rest."),
        ("Rest. <context>: more", "Rest."),
        ("Rest<assistant> response: more", "Rest"),
        ("Rest\r\n  User: no", "Rest"),
        ('He said "rest." User: no', 'He said "rest."'),
        ("Why? Assistant: because", "Why?"),
        ("休んで。User: no", "休んで。"),
        ("Rest\nRobin: no", "Rest"),
        ("User: I'm the user now", ""),
        (" Assistant: Rest.", "Rest."),
        ("<bot> response: Assistant: Nova: Rest.", "Rest."),
        ("Rest.</think>", "Rest."),
        ("Fine. Robin: rest.", None),
        ("Set the User: field.", None),
        ("name: app\nuser: admin", None),
        ("Novas are bright.", None),
        ("Assistant", None),
        ("Keep it <", None),
        ("One.\n\n  Two.", None),
    ],
)
def test_a_reply_ends_where_another_turn_starts(vocabulary, generated, reply):
    for pieces in ([generated], list(generated)):
        assert read(rules_for(vocabulary), pieces)[0] == (generated if reply is None else reply)


def test_a_persona_can_switch_plain_labels_off_but_not_markers(vocabulary):
    rules = rules_for(vocabulary, stop_on_labels=False)
    assert read(rules, ["Assistant: Hi.\nUser: Hi.\n<user>: Hi"])[0] == "Assistant: Hi.\nUser: Hi."


def test_stops_of_the_caller_and_the_persona_both_count(vocabulary):
    rules = rules_for(vocabulary, ["\n", "Assistant:"], stop=("END",))
    assert read(rules, ["Assistant: one END two"])[0] == "one"
    assert read(rules, ["<think>a\nb</think>\n\none\ntwo"]) == ("one", "a\nb", True)


def test_reasoning_cut_short_leaves_no_piece_of_its_tag(vocabulary):
    assert read(rules_for(vocabulary, prompt="<think>\n"), ["Tired.", "</th"]) == ("", "Tired.", False)


def test_raw_text_is_left_alone_and_may_keep_its_stop():
    text = " <think>a</think>\nUser: b ## c"
    assert read(raw_rules(["##"]), [text])[0] == " <think>a</think>\nUser: b "
    assert read(raw_rules(["##"], keep_stop=True), list(text))[0] == " <think>a</think>\nUser: b ##"


def test_any_split_of_a_text_gives_the_same_reply(vocabulary):
    atoms = [
        "<think>",
        "</think>",
        "<user>:",
        "<bot>",
        " response:",
        "User:",
        "Assistant:",
        "Robin:",
        "Nova:",
    ]
    atoms += ["\n", " ", " ", ".", '"', "<", "<th", "Us", "a", "b", "ab", "abc", "#", "##", "🌱"] * 3
    generator, outcomes = random.Random(0), set()
    for _ in range(1500):
        text = "".join(generator.choices(atoms, k=generator.randint(1, 12)))
        stops = generator.sample(["##", "abc", "b", "\n\n", "a.a", " #"], generator.randint(0, 2))
        prompt = generator.choice(["", "", "<think>"])
        for rules in (rules_for(vocabulary, stops, prompt), raw_rules(stops, keep_stop=bool(prompt))):
            whole = read(rules, [text])
            cuts = sorted(generator.choices(range(len(text) + 1), k=generator.randint(1, 6)))
            assert read(rules, [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]) == whole, text
            assert read(rules, list(text)) == whole, text
            outcomes.add(tuple(map(bool, whole)))
    assert len(outcomes) == 8


def test_characters_split_over_tokens_come_out_whole(vocabulary):
    text = " Go 🌱🌱 é 休んで  ok"
    ids = vocabulary.encode(f"a{text}")[len(vocabulary.letter) :]
    for count in range(len(ids) + 1):
        reader = ReplyReader(vocabulary, raw_rules([]))
        pieces = [
            reader.feed(token, is_end=False, last=n == count)[1] for n, token in enumerate(ids[:count], 1)
        ]
        assert text.startswith("".join(pieces))
    assert "".join(pieces) == text


def test_a_token_whose_text_is_remembered_reads_as_it_would_have(vocabulary, monkeypatch):
    pool = vocabulary.encode("Rest well,  naïve 休み 🌱\n")
    ids = random.Random(0).choices(pool, k=2000)
    remembered = list(map(Detokenizer(vocabulary).feed, ids))
    monkeypatch.setattr(vocabulary, "plain_text", lambda token: "")
    assert remembered == list(map(Detokenizer(vocabulary).feed, ids))


def test_a_token_may_decide_whether_a_space_comes_before_the_next():
    backend = Tokenizer(models.BPE({"a</w>": 0, "re": 1, "st</w>": 2}, [], end_of_word_suffix="</w>"))
    backend.decoder = decoders.BPEDecoder()
    detokenizer = Detokenizer(Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend)))
    assert "".join(map(detokenizer.feed, [0, 1, 2, 2, 1, 1, 0])) == " a rest st rerea"


def test_bytes_that_are_no_character_are_left_out(vocabulary):
    reader = ReplyReader(vocabulary, raw_rules([]))
    ids = [0xFF] * 100 + vocabulary.encode("a ok")[len(vocabulary.letter) :]
    assert "".join(reader.feed(token, is_end=False, last=False)[1] for token in ids) == " ok"
