import json

import pytest

from conversation.deploy.replay import changed
from conversation.saved_chats import SavedChat, write_chat
from conversation.settings import load_settings
from conversation.types import Message


@pytest.fixture
def chats(tmp_path):
    (folder := tmp_path / "chats").mkdir()
    texts = ["I keep putting things off. " * 5, "Tell me more.", "[red]Work\x1b[2J", "And?", " "]
    roles = ["user", "assistant"] * 3
    write_chat(folder / "a.json", SavedChat("coach", tuple(map(Message, roles, texts))))
    write_chat(folder / "b.json", SavedChat(None, (Message("user", "I want to kill myself."),)))
    return folder


@pytest.mark.hub
def test_each_turn_is_answered_on_both_sides_with_its_flags(command, model, chats):
    changes = ["max-new-tokens=1", "history_tokens=20", "care=on"]
    ran = command("replay", chats, "--model", model, "--json", *(f"--against={each}" for each in changes))
    report = json.loads(ran.out)
    first, second, empty, crisis = report["turns"]
    assert (first["a"]["text"], first["b"]["text"]) == ("Start small.", "Start")
    assert (first["a"]["cut_off"], first["b"]["cut_off"]) == (False, True)
    assert (second["message"], second["a"]["dropped_turns"], second["b"]["dropped_turns"]) == (3, 0, 2)
    assert "empty" in empty["a"]["error"]
    assert (crisis["a"]["crisis"], crisis["b"]["crisis"]) == (False, True)
    assert [(side["care_flags"], side["errors"]) for side in report["summary"].values()] == [(0, 1), (1, 1)]
    assert report["summary"]["a"]["median_seconds"] > 0


def test_the_table_shows_text_as_text(command, model, chats, bundle):
    ran = command("replay", chats / "a.json", "--model", model, "--against", bundle, "--against", "none")
    assert "[red]Work" in ran.out
    assert "\x1b" not in ran.out
    assert ran.out.count("Start small.") == 4
    assert "0 of 3 replies differ." in ran.out


@pytest.mark.parametrize(("change", "cause"), [("coahc", "'coach'"), ("histroy_tokens=1", "history_tokens")])
def test_a_wrong_change_is_refused(command, model, chats, change, cause):
    assert cause in command("replay", chats, "--model", model, "--against", change).error


def test_nothing_to_replay(command, model, tmp_path):
    assert "no user's message" in command("replay", tmp_path, "--model", model, "--against", "none").error


def test_no_change_is_lost_to_a_later_one(model, bundle, tmp_path):
    (persona := tmp_path / "tone=warm.txt").write_text("You are Ada.")
    changes = ["revision=v2", str(persona), "history_tokens=7", str(bundle), "model=other/model"]
    other = changed(load_settings(model), changes)
    assert (other.model, other.revision) == ("other/model", "v2")
    assert (other.persona, other.history_tokens) == (str(persona), 7)
    assert changed(other, ["model=third/model"]).revision is None


@pytest.mark.parametrize("path", ["long" * 80, "~nobody-here/x"])
def test_a_path_that_cannot_exist_is_one_sentence(command, model, chats, path):
    assert "can't be read" in command("replay", path, "--model", model, "--against", "none").error
    assert "`persona`" in command("replay", chats, "--model", model, "--against", path).error
    assert "is not a bundle" in command("check", path).error
