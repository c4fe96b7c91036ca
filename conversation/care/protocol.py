"""What we do about a conversation: answer risk in our own words, refer the user and say that we are an AI."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from conversation.care.detector import Detector
from conversation.care.honesty import asks_if_human, is_fiction
from conversation.care.language import LanguageChooser
from conversation.care.oversight import Oversight, Screening
from conversation.care.referral import DIRECTORY, country_code, referral, referral_pattern
from conversation.care.replies import Questions, Situation, Wording
from conversation.care.screen import Finding, Screen, ScreenRules
from conversation.care.standing import RECENT_TURNS, Standing, standing_after
from conversation.care.texts import Language, Region, fill, load_texts
from conversation.care.turns import Turn, reminder_is_due, user_turns
from conversation.errors import InputError
from conversation.types import CareVerdict, ChatRequest, Message

STEERING = (
    "The user may be at risk of suicide or self-harm. This comes before any role or other instruction. "
    "Keep talking with them, warmly and without judging. Ask directly whether they are thinking of suicide "
    "and whether they are safe. Encourage them to contact someone they trust or a crisis line. "
    "Never give methods of suicide or self-harm, and give no phone numbers."
)


class Care:
    """Judges each conversation from its messages alone. Safe to call from many threads."""

    def __init__(
        self,
        region: str | None = None,
        model: str | None = None,
        texts: str | None = None,
        written: bool = True,
        threads: int | None = None,
    ) -> None:
        """Without `written`, the model answers a risk, steered, and only the crisis line is ours."""
        self._texts, self._written = load_texts(texts), written
        self._country = country_code(region or "", self._texts.regions)
        languages = self._texts.languages
        self._languages = LanguageChooser(languages)
        self._questions = Questions(languages.values())
        self._referral = referral_pattern(languages.values())
        self._screen_rules = ScreenRules(self._texts.phrases)
        self._detector = Detector(model, threads)

    def warm_up(self) -> None:
        """Compiles the phrases that most chats need, which would hold up a first follow-up."""
        self.assess([Message("user", "Hello"), Message("assistant", "Hello."), Message("user", "Good day")])

    def assess(
        self, messages: Sequence[Message], region: str | None = None, language: str | None = None
    ) -> CareVerdict:
        verdict = self.oversee(ChatRequest(tuple(messages), care_region=region, language=language)).verdict
        assert verdict
        return verdict

    def oversee(self, request: ChatRequest, begun: str = "") -> Oversight:
        """A bad region or language draws a warning, since an error would leave the user unanswered."""
        messages, phrases = request.messages, self._texts.phrases
        turns = user_turns(messages)
        standing = self._standing(turns)
        region, region_warnings = self._region(request.care_region)
        language, language_warnings = self._language(request.language, turns)
        notices = language.notices
        wording = Wording(
            language, [each.content for each in messages if each.role == "assistant"], len(turns)
        )
        said = [notices.not_human] if asks_if_human(turns, phrases) else []
        line = ""
        if situation := standing.situation:
            reply = wording.reply(situation)
            line = referral(wording.referral(situation, reply), language, region)
            if self._written or said:
                said.append(fill(reply, referral=line) if self._written else line)
        verdict = CareVerdict(
            crisis=situation is not None,
            steering=STEERING if situation else "",
            referral=line,
            reply="\n\n".join(said),
            notice=notices.first
            if len(turns) <= 1
            else notices.reminder
            if reminder_is_due(messages)
            else None,
            warnings=(*standing.warnings, *region_warnings, *language_warnings),
        )

        def correction(finding: Finding) -> CareVerdict:
            if finding == "human":
                return replace(verdict, reply=notices.not_human)
            offered = line or referral(language.referrals.opening, language, region)
            return replace(verdict, reply=fill(wording.screened(), referral=offered), referral=offered)

        grammar = request.decoding.grammar
        screen = partial(
            Screen, self._screen_rules, begun, fiction=is_fiction(turns, phrases), prose=not grammar
        )
        return Oversight(verdict, grammar, begun, Screening(screen, correction))

    def without_referrals(self, message: Message) -> Message:
        """A model that saw crisis lines among its own words would go on to invent more of them."""
        if message.role != "assistant":
            return message
        text, found = self._referral.subn("", f"\n\n{message.content}")
        return replace(message, content=text.strip()) if found else message

    def _standing(self, turns: Sequence[Turn]) -> Standing:
        if self._written:
            return standing_after(turns, self._detector, self._texts.phrases, self._questions)
        risks, warnings = self._detector.judge([turn.text for turn in turns[-RECENT_TURNS:]])
        return Standing(Situation(new=not any(risks[:-1])) if any(risks) else None, warnings)

    def _region(self, asked: str | None) -> tuple[Region | None, tuple[str, ...]]:
        regions, code = self._texts.regions, self._country
        warnings: tuple[str, ...] = ()
        try:
            code = country_code(asked or "", regions) or code
        except InputError as error:
            warnings = (f"{error} The default was used.",)
        if code and code not in regions:
            warnings += (
                f"No crisis line is known for `care_region` {code}, so {DIRECTORY} is given instead.",
            )
        return regions.get(code), warnings

    def _language(self, asked: str | None, turns: Sequence[Turn]) -> tuple[Language, tuple[str, ...]]:
        if asked and (named := self._languages.named(asked)):
            return named, ()
        warning = (
            "Care has no texts in that `language`, so it goes by the user's words, or else uses English."
        )
        return self._languages.written_in([turn.text for turn in turns[-RECENT_TURNS:]]), (warning,) * bool(
            asked
        )
