import json
import tracemalloc
import zipfile
import zlib

import pytest

from conversation.errors import InputError, LimitError
from conversation.personas import greetings_for
from tests.support.cards import card, charx, chunk, png, read, script, text_chunk


def turns(persona):
    return [[(one.role, one.content) for one in example] for example in script(persona).examples]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_version_gives_the_same_script(version):
    fields = {"personality": "dry", "scenario": "<USER> is late.", "first_mes": "<bot> waves at {{User}}."}
    result = script(read(card(version, **fields)), "Hi", user_name="Sam")
    assert result.instructions == (
        "You are Inès, talking with Sam. Stay in character, and write only Inès's reply.\n\n"
        "Inès runs the ferry.\n\nInès's personality: dry\n\nScenario: Sam is late."
    )
    assert (result.greeting, result.warnings) == ("Inès waves at Sam.", ())


def test_the_system_prompt_replaces_ours_and_original_brings_ours_back():
    assert script(read(card(system_prompt="Rhyme."))).instructions == "Rhyme.\n\nInès runs the ferry."
    both = read(card(system_prompt="{{Original}} Rhyme.", post_history_instructions="{{original}} Be brief."))
    assert "write only Inès's reply. Rhyme." in script(both).instructions
    assert script(both).notes == ("Be brief.",)


def test_credits_are_kept_and_never_reach_the_prompt():
    persona = read(card(creator="Zed", creator_notes="Zed's notes", tags=["zed"], character_version=2))
    assert persona.description == "Zed's notes"
    assert persona.about == {"creator": "Zed", "tags": ("zed",), "character_version": "2"}
    assert "zed" not in repr(script(persona, "Hi")).lower()


def test_the_nickname_stands_for_char_in_every_greeting():
    persona = read(card(3, nickname="Skipper", first_mes="I'm <char>.", alternate_greetings=["{{char}}!"]))
    assert greetings_for(persona) == ("I'm Skipper.", "Skipper!")


def test_examples_are_split_into_dialogues_and_turns():
    text = "<START>\r\n{{user}}: Hi\r\n{{char}}: Ahoy.\r\nNote: wet.\r\n"
    text += "<start>\nShe nods.\n<USER>: Bye\nInès : Bye."
    assert turns(read(card(mes_example=text))) == [
        [("user", "Hi"), ("assistant", "Ahoy.\nNote: wet.")],
        [("assistant", "She nods."), ("user", "Bye"), ("assistant", "Bye.")],
    ]


def test_what_is_not_used_is_named_unless_it_is_empty():
    unused = {"assets": [{"uri": "x"}], "extensions": {"voice": 1, "fav": False}, "group_only_greetings": []}
    persona = read(card(3, first_mes="It is {{time}}.", **unused) | {"spec_version": "3.1"})
    assert script(persona).warnings == (
        "Ignored in the persona: whatever is new since version 3.0 of the card format, assets, "
        "extensions.voice, the macro {{time}}.",
    )


def test_nulls_and_other_letter_case_read_as_a_clean_card():
    loose = {"Spec": "chara_card_v2", "DATA": {"Name": "Inès", "DESCRIPTION": "{{char}} runs the ferry."}}
    assert read(loose) == read(card(scenario=None, character_book=None)) == read(card())


@pytest.mark.parametrize("kind", ["tEXt", "zTXt", "iTXt", "iTXt+"])
@pytest.mark.parametrize("place", [1, 2, 3])
def test_a_png_holds_its_card_in_any_text_chunk_anywhere(kind, place):
    assert read(png(text_chunk("Chara", card(), kind), place=place), "a.png") == read(card())


@pytest.mark.parametrize("order", [1, -1])
def test_ccv3_wins_over_chara(order):
    chunks = [text_chunk("chara", card(name="Old")), text_chunk("ccv3", card(3, name="New"))]
    assert read(png(*chunks[::order]), "a.png").name == "New"


@pytest.mark.parametrize("picture", [b"", b"\xff\xd8\xff\xe0 a JPEG in front"])
def test_charx(picture):
    archive = charx({"assets/icon.png": png(), "card.json": json.dumps(card(3))})
    assert read(picture + archive, "a.charx") == read(card(3))


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (png(), "a.png", "no `chara` or `ccv3`"),
        (png(text_chunk("chara", card()))[:60], "a.png", "cut short"),
        (png(chunk(b"tEXt", b"chara\0!!!")), "a.png", "`chara` chunk of a.png is damaged"),
        (png(chunk(b"zTXt", b"ccv3\0\0junk")), "a.png", "`ccv3` chunk of a.png is damaged"),
        (b"RIFF....WEBP", "a.png", "not a PNG"),
        (b"junk", "a.charx", "not a readable zip"),
        (charx({"deep/card.json": "{}"}), "a.charx", "no card.json"),
        (charx({"card.json": "{}"}, zipfile.ZIP_BZIP2), "a.charx", "unusually compressed"),
        ('{\n"name": "x",,\n}', "a.json", "line 2"),
        ("[]", "a.json", "holds no persona"),
        ("[" * 100_000, "a.json", "nested too deeply"),
        ({"spec": "lorebook_v3", "data": {"entries": []}}, "a.json", "no character"),
        (card(name="", description=""), "a.json", "is empty"),
        (card(description=["x"]), "a.json", "`description` in a.json is wrong"),
        (card(description="\ud83d"), "a.json", "surrogate"),
        (
            card(character_book={"entries": [{"enabled": "?"}]}),
            "a.json",
            r"`character_book.entries\[0\].enabled`",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_broken_card_gets_its_cause(content, name, cause):
    with pytest.raises(InputError, match=cause):
        read(content, name)


@pytest.mark.parametrize("wrap", ["a.png", "a.charx"])
def test_a_compression_bomb_is_refused_before_it_is_unpacked(wrap):
    flood = b" " * 30_000_000
    bomb = (
        png(chunk(b"zTXt", b"chara\0\0" + zlib.compress(flood)))
        if wrap == "a.png"
        else charx({"card.json": flood})
    )
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="max_persona_bytes"):
            read(bomb, wrap, max_persona_bytes=1_000_000)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_endless_chunks_files_and_values_are_refused():
    with pytest.raises(LimitError, match="chunks"):
        read(png(chunk(b"abCd", b"") * 100_001), "a.png")
    with pytest.raises(LimitError, match="files"):
        read(charx({str(n): "" for n in range(10_001)}, zipfile.ZIP_STORED), "a.charx")
    with pytest.raises(LimitError, match="max_persona_text_bytes"):
        read(card(character_book={"entries": [{}] * 70_000}))


def test_an_embedded_picture_is_not_counted_as_text():
    assert read(card(3, assets=[{"uri": "data:" + "A" * 2_000_000}])).ignored == ("assets",)
    with pytest.raises(LimitError, match="max_persona_text_bytes"):
        read(card(3, description="A" * 2_000_000))
