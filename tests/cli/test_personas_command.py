import pytest

from conversation.personas import PersonaLibrary
from conversation.settings import Limits
from tests.support.cards import card, png, text_chunk
from tests.support.checkpoints import scripted_model
from tests.support.commands import conversation


@pytest.fixture
def picture(tmp_path):
    data = card(
        creator_notes="[red]Ferry\x1b[2J", system_prompt="Sail.", first_mes="Ahoy", extensions={"voice": 1}
    )
    (file := tmp_path / "Ferry.png").write_bytes(png(text_chunk("chara", data)))
    return file


def test_list_shows_text_as_text_and_reports_a_broken_file(picture):
    (picture.parent / "bad.json").write_text("{")
    ran = conversation("personas", "--persona-dir", picture.parent)
    assert "coach (default)" in ran.out
    assert "[red]Ferry\ufffd[2J" in ran.out
    assert "bad.json is not valid JSON" in ran.err


def test_show_counts_tokens(picture, tmp_path):
    model = scripted_model(tmp_path / "model", ["Hi"])
    (model / "model.safetensors").unlink()
    ran = conversation("personas", "show", picture, "--model", model)
    instructions = "Sail.\n\nInès runs the ferry."
    assert f"Instructions ({len(instructions.encode())} tokens)\n{instructions}\n" in ran.out
    assert "Greeting 1 (4 tokens)\nAhoy\n" in ran.out
    assert "Ignored: extensions.voice" in ran.out


def test_import_writes_the_same_persona_and_says_what_it_left(picture):
    ran = conversation("personas", "import", picture, "--persona-dir", picture.parent)
    assert "Not imported: extensions.voice" in ran.err
    written, source = (
        PersonaLibrary(str(picture.parent / name), None, Limits()) for name in ("ferry.toml", picture.name)
    )
    assert written.default == source.default


def test_import_overwrites_only_when_asked(picture):
    (target := picture.parent / "mine.toml").write_text("mine")
    ran = conversation("personas", "import", picture, "-o", target)
    assert (ran.code, target.read_text()) == (1, "mine")
    assert "--force" in ran.err
    assert conversation("personas", "import", picture, "-o", target, "--force").code == 0
    assert target.read_text().startswith("format = 1\n")
