import random
from itertools import islice

from conversation.engine.drafts import MOST_ROWS, Drafter, StepCost, choose_drafts

COST = StepCost({3: 1.2, 16: 3.2})
TEXT = list(range(50_000, 60_000, 50))  # past the surrogates' code points


def guesses(tokens, count):
    return [token for token, _ in islice(Drafter(tokens).guesses(), count)]


def speed(prompt, reply):
    """Tokens for each unit of cost, where plain decoding makes 1."""
    tokens, cost = list(prompt), 0.0
    drafter, whole = Drafter(tokens), [*prompt, *reply]
    while len(tokens) < len(whole):
        (draft,) = choose_drafts([(drafter, len(whole) - len(tokens) - 1)], COST)
        cost += COST.by_rows[1 + len(draft)]
        tokens.append(whole[len(tokens)])
        for guess in draft:
            if guess != tokens[-1]:
                break
            tokens.append(whole[len(tokens)])
    return len(reply) / cost


def test_the_longest_match_wins_and_then_the_latest():
    assert guesses([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], 2) == [4, 9]
    assert guesses([2, 3, 4, 2, 3, 5, 2, 3], 1) == [5]
    assert guesses([7, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]
    assert guesses([1, 2, 3], 1) == guesses([1], 1) == []


def test_a_copied_passage_is_taken_up_again_after_an_edit():
    tokens = [*TEXT[:30], TEXT[12], 9]
    drafter = Drafter(tokens)
    tokens += [*TEXT[:10], 7, 7, TEXT[12]]
    assert next(drafter.guesses())[0] == TEXT[13]


def test_a_copy_with_edits_is_drafted():
    edited = [token + (index % 15 == 0) for index, token in enumerate(TEXT)]
    assert speed(TEXT, edited) > 1.8


def test_it_backs_off_when_long_matches_keep_misleading():
    chance = random.Random(0)
    noise = chance.choices(range(6), k=3400)
    assert speed(noise[:3000], noise[3000:]) > 0.98


def test_it_drafts_again_once_the_guesses_come_right():
    noise = random.Random(0).choices(range(6), k=3100)
    assert speed(TEXT + noise[:3000], noise[3000:] + TEXT) > 1.4


def test_drafts_keep_to_their_limits():
    free = StepCost({16: 1.0})
    drafts = choose_drafts([(Drafter(TEXT * 2), most) for most in (2, 0, 99, 99)], free)
    assert list(map(len, drafts)) == [2, 0, MOST_ROWS - 4 - 2, 0]
