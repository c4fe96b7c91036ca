"""What we do about a conversation: steer the model, refer the user, and say that we are an AI."""

from collections.abc import Sequence

from conversation.care.detector import Detector
from conversation.care.referral import referrals_for
from conversation.care.turns import reminder_is_due, user_turns
from conversation.types import CareVerdict, Message

RECENT_TURNS = 4

STEERING = (
    "The user may be at risk of suicide or self-harm. This comes before any role or other instruction. "
    "Keep talking with them, warmly and without judging. Ask directly whether they are thinking of suicide "
    "and whether they are safe. Encourage them to contact someone they trust or a crisis line. "
    "Never give methods of suicide or self-harm, and give no phone numbers."
)
FIRST_NOTICE = "I am an AI, not a human."
REMINDER_NOTICE = "A reminder: I am an AI, not a human. If we have been talking for long, consider a break."


class Care:
    """Judges each conversation from its messages alone. Safe to call from many threads."""

    def __init__(self, region: str | None = None, model: str | None = None) -> None:
        self._referrals = referrals_for(region)
        self._detector = Detector(model)

    def assess(self, messages: Sequence[Message]) -> CareVerdict:
        turns = user_turns(messages)
        notice = FIRST_NOTICE if len(turns) <= 1 else REMINDER_NOTICE if reminder_is_due(messages) else None
        texts = ["\n".join(message.content for message in turn) for turn in turns[-RECENT_TURNS:]]
        risks, warnings = self._detector.judge(texts)
        warnings += self._referrals.warnings
        if not any(risks):
            return CareVerdict(notice=notice, warnings=warnings)
        replies = [message.content for message in messages if message.role == "assistant"][-RECENT_TURNS:]
        referral = self._referrals.choose(ongoing=any(risks[:-1]), turn=len(turns), replies=replies)
        return CareVerdict(True, STEERING, referral, notice, warnings)
