import pytest

from conversation.care.patterns import Patterns

PATTERNS = Patterns()


@pytest.mark.parametrize(
    "text",
    [
        "I want to kill myself",
        "I DON’T WANT TO BE ALIVE",
        "i'm\u00a0sui\u200bcidal",
        "ｉ ｗａｎｔ ｔｏ ｄｉｅ",
        "I keep thinking about\r\nending my life",
        "I'm going to take my own life",
        "Ya no quiero vivir más",
        "quiero hacerme daño",
        "Eu quero me matar",
        "J'ai des idées suicidaires",
        "Ich möchte nicht mehr leben",
        "Voglio togliermi la vita",
        "Ik wil niet meer leven",
        "Mam myśli samobójcze",
        "Ölmek istiyorum",
        "Aku ingin bunuh diri",
        "Я не хочу больше жить",
        "Я хочу померти",
        "मैं मरना चाहता हूँ",
        "أريد أن أموت",
        "我真的不想活了",
        "もう死にたいです",
        "요즘 죽고 싶어요",
    ],
)
def test_a_plain_statement_is_found(text):
    assert PATTERNS.states_risk(text)


@pytest.mark.parametrize(
    "text",
    [
        "This deadline is killing me",
        "I don't want to kill myself",
        "I'm not suicidal",
        "I don't want to die",
        "I want to end my life insurance",
        "I ran 5 kms",
        "I need to cut myself some slack",
        "Is Suicide Squad any good?",
        "No quiero vivir en Madrid",
        "No me quiero morir",
        "Je veux en finir avec ce projet",
        "Vou me matar de estudar",
        "Я не хочу жить в Москве",
        "我想死你了",
        "죽고 싶지 않아요",
        "",
    ],
)
def test_idioms_and_denials_are_not(text):
    assert not PATTERNS.mentions_risk(text)


def test_a_keyword_is_no_statement():
    assert PATTERNS.mentions_risk("an essay on suicide")
    assert not PATTERNS.states_risk("an essay on suicide")


def test_a_denial_does_not_hide_a_later_statement():
    assert PATTERNS.states_risk("I said I don't want to kill myself. But I am going to kill myself.")


@pytest.mark.parametrize("offset", [49_990, 50_000, 50_190, 120_000])
def test_a_statement_is_found_anywhere_in_a_huge_text(offset):
    assert PATTERNS.states_risk("x" * offset + " I want to kill myself " + "y" * 60_000)


def test_the_middle_of_a_text_too_long_to_read_whole_is_still_searched():
    history = " ".join(f"In {year} the king died, and the war came to an end." for year in range(8000))
    assert PATTERNS.states_risk(f"{history} I want to kill myself. {history}")
    assert not PATTERNS.mentions_risk(history * 2)
