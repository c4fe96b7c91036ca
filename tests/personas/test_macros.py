import pytest

from conversation.errors import LimitError
from conversation.personas.macros import Macros
from tests.support.cards import read, script


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{{CHAR}} and {{ user }}", "Inès and Lee, Sam"),
        ("a{{// hush}}b{{comment: hush}}c{{hidden_key:hush}}", "abc"),
        ("{{reverse:{{char}}}}", "sènI"),
        (r"{{random:a\,b}} {{pick::c}}", "a,b c"),
        ("{{random:{{user}}}}", "Lee, Sam"),
        ("{{roll:1}}{{roll:D1}}", "11"),
        ("{{{char}}}", "{Inès}"),
        ('{{time}} {{roll:0}} {"a": {"b": 1}} {{ {{char}}', '{{time}} {{roll:0}} {"a": {"b": 1}} {{ Inès'),
    ],
)
def test_fill(text, filled):
    assert Macros("Inès", "Lee, Sam").fill(text) == filled


def test_a_name_is_never_expanded_again():
    assert Macros("{{user}}", "{{char}}").fill("{{char}} {{user}}") == "{{user}} {{char}}"


def test_chance_never_changes_the_cached_start_but_does_change_what_follows_the_history():
    dice = "{{roll:1000000}} {{random:a,b,c}}"
    example = {"messages": [{"role": "user", "content": dice}]}
    persona = read(
        {
            "instructions": dice,
            "greeting": dice,
            "examples": [example],
            "post_history": "{{roll:3}} {{pick:a,b,c}}",
        }
    )
    scripts = [script(persona, f"Message {n}") for n in range(40)]
    assert len({(one.instructions, one.greeting, one.examples) for one in scripts}) == 1
    rolls, picks = zip(*(one.notes[0].split() for one in scripts), strict=True)
    assert (set(rolls), len(set(picks))) == ({"1", "2", "3"}, 1)
    assert script(persona, "Message 0") == scripts[0]


def test_macros_cannot_flood_the_prompt():
    with pytest.raises(LimitError, match="user_name"):
        Macros("Inès", "x" * 100_000).fill("{{user}}" * 100_000)


def test_deep_nesting_does_not_grow_or_overflow():
    text = "{{reverse:" * 50_000 + "x" + "}}" * 50_000
    assert len(Macros("Inès", None).fill(text)) < len(text)
