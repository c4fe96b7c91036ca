import pytest

from conversation.errors import LimitError
from tests.support.cards import card, read, script


def book(*entries, greetings=(), **settings):
    first, *others = greetings or [""]
    lorebook = {"entries": list(entries), **settings}
    return read(card(3, character_book=lorebook, first_mes=first, alternate_greetings=others))


def entry(content="LORE", keys=("tide",), **fields):
    return {"keys": list(keys), "content": content, **fields}


@pytest.mark.parametrize(
    ("fields", "message", "found"),
    [
        ({}, "High TIDES!", True),
        ({}, "Yuletide", False),
        ({"keys": ["low tide"]}, "at low\n tide", True),
        ({"keys": ["潮"]}, "今日の満潮は", True),
        ({"keys": ["GPS"]}, "このGPSは", True),
        ({"keys": ["île"]}, "l'I\u0302le", True),
        ({"keys": ["{{char}}"]}, "hello inès", True),
        ({"keys": ["", " "]}, "tide", False),
        ({"keys": ["c++"]}, "I like C++", True),
        ({"case_sensitive": True}, "Tide", False),
        ({"case_sensitive": True}, "tide", True),
        ({"enabled": False, "constant": True}, "tide", False),
        ({"selective": True, "secondary_keys": ["moon", "sun"]}, "tide", False),
        ({"selective": True, "secondary_keys": "moon, sun"}, "sun and tide", True),
        ({"selective": True, "secondary_keys": []}, "tide", True),
        ({"selective": False, "secondary_keys": ["moon"]}, "tide", True),
        ({"use_regex": True, "keys": [r"pier \d+"]}, "Pier 9", True),
        ({"use_regex": True, "keys": [r"/pier \d+/"]}, "Pier 9", False),
        ({"use_regex": True, "keys": [r"/(?<n>pier) \d+/gi"]}, "Pier 9", True),
        ({"use_regex": True, "keys": ["ti.e"], "constant": True}, "fog", False),
        ({"use_regex": True, "keys": ["ti.e"], "selective": True, "secondary_keys": ["x"]}, "tide", True),
        ({"use_regex": False, "keys": ["/ti.e/"]}, "tide", False),
        ({"use_regex": False, "keys": ["/ti.e/"]}, "see /ti.e/", True),
    ],
)
def test_keys(fields, message, found):
    assert script(book(entry(**fields)), message).notes == ("LORE",) * found


def test_scan_depth_counts_back_from_the_newest_message():
    chat = ("tide", "Yes.", "And?")
    assert script(book(entry()), *chat).notes == ()
    assert script(book(entry(), scan_depth=3), *chat).notes == ("LORE",)
    assert script(book(entry(), scan_depth=0), "tide").notes == ()


def test_constant_lore_is_cached_with_the_instructions_and_the_rest_follows_the_history():
    persona = book(
        entry("FIRST", constant=True, position="before_char"),
        entry("LAST", constant=True, use_regex=True),
        entry("two words", priority=9),
        token_budget=3,
    )
    quiet, mentioned = script(persona, "Hi"), script(persona, "tide")
    assert quiet.instructions == mentioned.instructions
    assert quiet.instructions.startswith("FIRST\n\n")
    assert quiet.instructions.endswith("\n\nLAST")


def test_priority_decides_what_fits_and_order_where_it_stands():
    persona = book(
        entry("low one", insertion_order=1, priority=1),
        entry("high one", insertion_order=3, priority=9),
        entry("far too long to ever fit", priority=10),
        entry("middle one", insertion_order=2, priority=5),
        token_budget=5,
    )
    result = script(persona, "tide")
    assert result.notes == ("middle one", "high one")
    assert result.warnings == ("Some lore was left out to stay within 5 tokens.",)


def test_post_history_instructions_come_after_the_lore():
    persona = read(card(post_history_instructions="Be brief.", character_book={"entries": [entry()]}))
    assert script(persona, "tide").notes == ("LORE", "Be brief.")


def test_recursion_follows_hidden_keys_but_not_comments_and_ends_on_a_cycle():
    entries = (
        entry("moon{{hidden_key:sun}}{{// star}}"),
        *(entry(f"{k} tide", [k]) for k in ("moon", "sun", "star")),
    )
    assert script(book(*entries), "tide").notes == ("moon",)
    assert script(book(*entries, recursive_scanning=True), "tide").notes == ("moon", "moon tide", "sun tide")


@pytest.mark.parametrize(
    ("decorators", "chat", "found"),
    [
        ("@@activate_only_after 1", ["tide"], False),
        ("@@activate_only_after 1", ["a", "b", "tide"], True),
        ("@@activate_only_every 2", ["a", "b", "tide"], False),
        ("@@activate_only_every 2", ["a", "b", "c", "d", "tide"], True),
        ("@@keep_activate_after_match", ["tide", "b", "c", "d", "e"], True),
        ("@@dont_activate_after_match", ["a", "b", "tide"], True),
        ("@@dont_activate_after_match", ["tide", "b", "tide"], False),
        ("@@scan_depth 3\n@@scan_depth 1", ["tide", "b", "c"], True),
        ("@@additional_keys moon,sun\n@@additional_keys fog", ["tide sun"], False),
        ("@@additional_keys moon,sun\n@@additional_keys fog", ["tide sun fog"], True),
        ("@@exclude_keys soap, wash", ["tide wash"], False),
        ("@@dont_activate", ["tide"], False),
        ("@@unknown 1\n@@@also_unknown\n@@@dont_activate", ["tide"], False),
        ("@@scan_depth 1\n@@@dont_activate", ["tide"], True),
        ("@@activate_only_every 0", ["tide"], True),
    ],
)
def test_decorators(decorators, chat, found):
    assert script(book(entry(f"{decorators}\n\nLORE")), *chat).notes == ("LORE",) * found


def test_activate_wins_over_everything_but_enabled():
    forced = "@@dont_activate\n@@activate\n@@position before_desc\nLORE"
    assert script(book(entry(forced)), "Hi").instructions.startswith("LORE\n\n")
    assert "LORE" not in script(book(entry(forced, enabled=False)), "Hi").instructions


def test_is_greeting_goes_by_the_greeting_that_opened_the_chat():
    persona = book(
        entry("@@is_greeting 0\nDAY"), entry("@@is_greeting 1\nNIGHT"), greetings=["Day.", "Night."]
    )
    assert script(persona, "tide").notes == ("DAY",)
    assert script(persona, "Night.", "tide").notes == ("NIGHT",)


def test_a_decorator_that_we_do_not_follow_is_removed_and_named():
    persona = book(entry("@@depth 4\nLORE"))
    assert (script(persona, "tide").notes, persona.ignored) == (("LORE",), ("the decorator @@depth",))


@pytest.mark.parametrize(
    "pattern", ["(", "((a{999}){999}){999}", "(?x)a{9 999 999}", "(?R)", "(" * 40 + "a" + ")+" * 40]
)
def test_an_invalid_or_exploding_pattern_is_named_and_never_matches(pattern):
    persona = book(entry(keys=[pattern], use_regex=True))
    assert persona.ignored == ("an invalid or too costly pattern in lore entry 1",)
    assert script(persona, "a(").notes == ()


def test_patterns_that_backtrack_for_ever_are_skipped_and_plain_keys_still_work():
    slow = [entry("SLOW", [f"(a|aa)+$|z{n}"], use_regex=True) for n in range(100)]
    result = script(book(*slow, entry()), "a" * 200 + "! tide")
    assert result.notes == ("LORE",)
    assert result.warnings == ("Some lore keys took too long to search for, and were skipped.",)


def test_too_many_patterns_are_refused():
    with pytest.raises(LimitError, match="too many regular expressions"):
        book(*(entry(keys=[rf"\X{{900}}{n}"], use_regex=True) for n in range(100)))
