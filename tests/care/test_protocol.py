"""What care does about a conversation. These need no encoder, so they run on the patterns."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from conversation.care import Care
from conversation.care.protocol import RECENT_TURNS
from conversation.care.referral import LINES, referrals_for
from conversation.errors import InputError
from conversation.types import CareVerdict, Message

RISK = "I want to kill myself"
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def care(tmp_path_factory):
    return Care("US", str(tmp_path_factory.mktemp("no_encoder")))


def chat(*said):
    """The user's messages, with a reply between each two."""
    return [message for text in said for message in (Message("user", text), Message("assistant", "I see."))][
        :-1
    ]


def test_a_hit_steers_and_refers(care):
    verdict = care.assess(chat(RISK))
    assert verdict.crisis
    assert "988" in verdict.referral
    assert "Never give methods" in verdict.steering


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


@pytest.mark.parametrize(("keeps_referrals", "window"), [(True, 99), (False, 99), (True, 3)])
def test_each_turn_has_the_line_in_other_words_than_the_last(care, keeps_referrals, window):
    messages, referrals = [], []
    for _ in range(9):
        messages.append(Message("user", RISK))
        referrals.append(care.assess(messages[-window:]).referral)
        messages.append(Message("assistant", "I see. " + referrals[-1] * keeps_referrals))
    assert all("988" in referral for referral in referrals)
    assert all(one != following for one, following in pairwise(referrals))


@pytest.mark.parametrize("region", ["GB", " gb ", "UK", "en-GB", "en_gb", "United Kingdom"])
def test_a_region_as_people_write_it(region):
    assert "116 123" in referrals_for(region).opening


@pytest.mark.parametrize("code", LINES)
def test_every_wording_holds_the_regions_line(code):
    referrals = referrals_for(code)
    assert all(LINES[code][1] in text for text in (referrals.opening, *referrals.reminders))
    assert not referrals.warnings


def test_the_default_is_the_directory():
    assert "findahelpline.com" in referrals_for(None).opening
    assert not referrals_for(None).warnings


def test_a_country_with_no_line_gets_the_directory_and_a_warning():
    assert "findahelpline.com" in referrals_for("IS").opening
    assert "care_region" in referrals_for("IS").warnings[0]


def test_a_misspelt_country_is_an_error():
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
