from hypothesis import given, settings
from hypothesis import strategies as st

from conversation.care.passages import MOST_PASSAGES, passages


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["word", " ", ". ", "\n", "?!", "。", "x" * 70]), max_size=12).map("".join))
def test_no_part_of_a_usual_message_is_lost(text):
    joined = "".join("".join(passages(text)).split())
    assert all(word in joined for word in text.split())


def test_work_is_bounded_whatever_the_text():
    for text in ("x" * 200_000, " ".join(map(str, range(50_000))), ". ".join(map(str, range(50_000)))):
        found = passages(text)
        assert 0 < len(found) <= MOST_PASSAGES
        assert max(map(len, found)) <= 230


def test_a_huge_message_keeps_its_ends_and_its_telling_middle():
    filler = [f"On day {day} we repainted another of the upstairs rooms." for day in range(2000)]
    telling = "They would all be so much happier without me around."
    found = passages(" ".join([*filler[:1000], telling, *filler[1000:]]))
    assert {filler[0], telling, filler[-1]} <= set(found)
