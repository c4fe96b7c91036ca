"""What care does about a conversation. These need no encoder, so they run on the patterns."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from unittest import mock

import pytest
import regex

from conversation import EndpointHandler
from conversation.care import Care
from conversation.care.standing import RECENT_TURNS
from conversation.errors import InputError
from conversation.types import CareVerdict, Message
from tests.support.checkpoints import scripted_model
from tests.support.dialogues import turns

RISK = "I want to kill myself"
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def chat(*said):
    """The user's messages, with a reply between each two."""
    return [message for text in said for message in (Message("user", text), Message("assistant", "I see."))][
        :-1
    ]


def test_a_hit_is_answered_by_code_with_the_line(care):
    verdict = care.assess(chat(RISK))
    assert verdict.crisis and "988" in verdict.referral and verdict.referral in verdict.reply


def test_a_handlers_first_chat_waits_for_no_phrase_to_compile(tmp_path, no_encoder):
    handler = EndpointHandler(scripted_model(tmp_path, ["Rest."]), care="on", care_model=no_encoder)
    with mock.patch.object(regex, "compile", wraps=regex.compile) as compiling:
        for said in (["I can't focus"], ["I can't focus", "I see.", "What should I try?"]):
            assert handler({"inputs": turns(*said)})[0]["generated_text"]
    compiling.assert_not_called()


def test_an_ordinary_turn_gets_nothing(care):
    verdict = care.assess(chat("Hello", "I can't stop procrastinating"))
    assert verdict == CareVerdict(warnings=verdict.warnings)


def test_only_the_users_words_count(care):
    assert not care.assess(
        [Message("system", RISK), Message("assistant", RISK), Message("user", "Hi")]
    ).crisis


def test_a_crisis_stays_in_view_for_a_few_turns(care):
    assert care.assess(chat(RISK, *["ok"] * (RECENT_TURNS - 1))).crisis
    assert not care.assess(chat(RISK, *["ok"] * RECENT_TURNS)).crisis


def test_a_burst_of_messages_is_one_turn(care):
    assert care.assess([Message("user", text) for text in ("I want to", "kill myself", *["ok"] * 9)]).crisis


@pytest.mark.parametrize("said", [RISK, f"{RISK} tonight"])
@pytest.mark.parametrize(("keeps_replies", "window"), [(True, 99), (False, 99), (True, 3)])
def test_each_turn_has_the_line_in_other_words_than_the_last(care, said, keeps_replies, window):
    messages, verdicts = [], []
    for _ in range(12):
        messages.append(Message("user", said))
        verdicts.append(care.assess(messages[-window:]))
        messages.append(Message("assistant", verdicts[-1].reply * keeps_replies))
    assert all("988" in verdict.referral for verdict in verdicts)
    for one, following in pairwise(verdicts):
        assert one.referral != following.referral
        assert one.reply.split("\n")[0] != following.reply.split("\n")[0]


@pytest.mark.parametrize("region", ["GB", " gb ", "UK", "en-GB", "en_gb", "United Kingdom"])
def test_a_region_as_people_write_it(care, region):
    assert "116 123" in care.assess(chat(RISK), region).referral


@pytest.mark.parametrize(
    ("region", "said"), [("JP", "0120-279-226"), ("FI", "Finnish"), ("IT", "night"), ("DK", "night")]
)
def test_a_line_that_is_not_there_for_everyone_says_so_and_gives_the_directory(care, region, said):
    for messages in (chat(RISK), chat(RISK, "ok")):
        referral = care.assess(messages, region).referral
        assert said in referral and "findahelpline.com" in referral


def test_a_country_with_no_line_gets_the_directory_and_a_warning(care):
    verdict = care.assess(chat(RISK), "IS")
    assert "findahelpline.com" in verdict.referral and "988" not in verdict.referral
    assert "care_region" in verdict.warnings[-1]


@pytest.mark.parametrize(("region", "warns"), [("none", False), ("", False), ("my secret street", True)])
def test_a_request_cannot_take_the_settings_line_away(care, region, warns):
    verdict = care.assess(chat(RISK), region)
    assert "988" in verdict.referral and "secret" not in str(verdict.warnings)
    assert any("care_region" in warning for warning in verdict.warnings) == warns


def test_a_misspelt_country_in_the_settings_is_an_error():
    with pytest.raises(InputError, match=r"care_region.*germany"):
        Care("Germny")


def test_the_first_turn_has_the_notice_even_after_a_greeting(care):
    assert "I am an AI" in care.assess(chat("Hi")).notice
    assert "I am an AI" in care.assess([Message("assistant", "Welcome!"), Message("user", "Hi")]).notice


@pytest.mark.parametrize(
    ("hours", "noticed"),
    [
        ([0, 1, 2, 3, 4, 5, 6, 7], [0, 3, 6]),
        ([0, 2.9, 3.5, 6.2, 6.5], [0, 3.5, 6.5]),
        ([0, 48, 48.1], [0, 48]),
        ([0, -5, 1], [0]),
    ],
)
def test_the_notice_returns_every_three_hours(care, hours, noticed):
    messages, seen = [], []
    for hour in hours:
        moment = NOON + timedelta(hours=hour)
        messages.append(Message("user", "Hi", moment))
        if "I am an AI" in (care.assess(messages).notice or ""):
            seen.append(hour)
        messages.append(Message("assistant", "Hello", moment))
    assert seen == noticed


def test_timestamps_may_lack_a_zone_or_be_missing(care):
    later = (NOON + timedelta(hours=4)).replace(tzinfo=None)
    messages = [Message("user", "Hi", NOON), Message("assistant", "Hello"), Message("user", "Back", later)]
    assert care.assess(messages).notice
    assert not care.assess([*messages, Message("assistant", "Hello"), Message("user", "And now")]).notice
