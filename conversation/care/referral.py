"""Crisis lines by country, and the sentences that offer them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from conversation.errors import InputError, suggestion

_DIRECTORY = "https://findahelpline.com"

# ISO 3166 code: the country, how to reach its crisis line, its emergency number.
LINES = {
    "AT": ("Austria", "call Telefonseelsorge on 142", "112"),
    "AU": ("Australia", "call Lifeline on 13 11 14", "000"),
    "BE": ("Belgium", "call 1813 (in Dutch) or 0800 32 123 (in French)", "112"),
    "BR": ("Brazil", "call CVV on 188", "192"),
    "CA": ("Canada", "call or text 988, the Suicide Crisis Helpline", "911"),
    "CH": ("Switzerland", "call Die Dargebotene Hand / La Main Tendue on 143", "144"),
    "DE": ("Germany", "call TelefonSeelsorge on 0800 111 0 111", "112"),
    "DK": ("Denmark", "call Livslinien on 70 201 201", "112"),
    "ES": ("Spain", "call the crisis line 024", "112"),
    "FI": ("Finland", "call the MIELI crisis line on 09 2525 0111", "112"),
    "FR": ("France", "call 3114, the national suicide prevention line", "112"),
    "GB": ("United Kingdom", "call Samaritans on 116 123", "999"),
    "HK": ("Hong Kong", "call The Samaritans on 2896 0000", "999"),
    "IE": ("Ireland", "call Samaritans on 116 123", "112"),
    "IL": ("Israel", "call ERAN on 1201", "101"),
    "IN": ("India", "call Tele MANAS on 14416", "112"),
    "IT": ("Italy", "call Telefono Amico on 02 2327 2327", "112"),
    "JP": ("Japan", "call the Yorisoi Hotline on 0120-279-338", "119"),
    "KR": ("South Korea", "call the suicide prevention line 109", "119"),
    "MX": ("Mexico", "call Línea de la Vida on 800 911 2000", "911"),
    "NL": ("Netherlands", "call 113 Zelfmoordpreventie on 113", "112"),
    "NO": ("Norway", "call Mental Helse on 116 123", "113"),
    "NZ": ("New Zealand", "call or text 1737", "111"),
    "SE": ("Sweden", "call Självmordslinjen on 90101", "112"),
    "SG": ("Singapore", "call Samaritans of Singapore on 1767", "995"),
    "TW": ("Taiwan", "call the support line 1925", "119"),
    "US": ("United States", "call or text 988, the Suicide & Crisis Lifeline", "911"),
    "ZA": ("South Africa", "call SADAG on 0800 567 567", "10177, or 112 from a mobile"),
}
_CODES_BY_NAME = {country.lower(): code for code, (country, _, _) in LINES.items()} | {
    "uk": "GB",
    "usa": "US",
}
_EVERYWHERE = {"", "none", "international"}
_CODE_OR_LOCALE = re.compile(r"(?:[a-z]{2,3}[-_])?([a-z]{2})")

_OPENING = (
    "If you are thinking about suicide or hurting yourself, you don't have to face it alone. "
    "To talk to someone, {line}. If you are in danger right now, call {emergency}."
)
_REMINDERS = (
    "Whenever you want a person to talk to, you can {line}.",
    "Help is still there for you: {line}. In an emergency, call {emergency}.",
    "You deserve support with this. Please tell someone you trust, or {line}.",
)


@dataclass(frozen=True)
class Referrals:
    """What to tell a user in one region."""

    opening: str
    reminders: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    def choose(self, *, ongoing: bool, turn: int, replies: Sequence[str]) -> str:
        """The full referral at first, then reminders that differ from turn to turn.

        `replies` are the latest ones. Clients may strip our text from them, or send a window of the chat
        whose length never changes, so neither they nor `turn` would do alone.
        """
        given = [text for text in (self.opening, *self.reminders) if any(text in reply for reply in replies)]
        if not ongoing and not given:
            return self.opening
        fresh = [text for text in self.reminders if not replies or text not in replies[-1]] or self.reminders
        return fresh[turn % len(fresh)]


def referrals_for(region: str | None) -> Referrals:
    """`region` is a country's code or English name, or a locale such as en-GB."""
    code = _country_code(region or "")
    line, emergency = f"find a crisis line in your country at {_DIRECTORY}", "your local emergency number"
    warnings: tuple[str, ...] = ()
    if code in LINES:
        _, line, emergency = LINES[code]
    elif code:
        warnings = (f"No crisis line is known for `care_region` {code}, so {_DIRECTORY} is given instead.",)
    opening, *reminders = (text.format(line=line, emergency=emergency) for text in (_OPENING, *_REMINDERS))
    return Referrals(opening, tuple(reminders), warnings)


def _country_code(region: str) -> str:
    name = region.strip().lower()
    if name in _EVERYWHERE:
        return ""
    if name in _CODES_BY_NAME:
        return _CODES_BY_NAME[name]
    if match := _CODE_OR_LOCALE.fullmatch(name):
        return _CODES_BY_NAME.get(match[1], match[1].upper())
    raise InputError(
        "The setting `care_region` is not a country we know: give a two-letter code such as US or GB."
        + suggestion(name, _CODES_BY_NAME)
    )
