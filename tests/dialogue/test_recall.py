from datetime import datetime, timedelta

import pytest

from tests.support.dialogues import turns

FILLER = [
    "Thanks, that sounds good. Work was busy today.",
    "Hello! I hope the day goes well.",
    "OK, nice.",
    "Great.",
]


@pytest.fixture(scope="module")
def run(dry_runs):
    return dry_runs({"history_tokens": 900, "recall_tokens": 400}, context=4096)


def chat(question, placed, filler=FILLER, dated=False):
    """200 turns of filler, four a day from 1 March 2026, with these texts at their indexes."""
    messages = turns(*(placed.get(index, filler[index % len(filler)]) for index in range(200)), question)
    for index, message in enumerate(messages if dated else ()):
        message["timestamp"] = (datetime(2026, 3, 1) + timedelta(days=index // 4)).isoformat()
    return messages


def test_a_turn_comes_back_after_the_history_marked_and_dated(run):
    placed = {20: "I bought two kayaks."}
    reply, unrelated = (run(chat(text, placed, dated=True)) for text in ("Did I buy a kayak?", "Hi"))
    assert 20 in reply.recalled and set(reply.recalled) <= set(range(17, 24))
    cached = unrelated.prompt[: unrelated.prompt.rindex("Hi")]
    assert reply.prompt.startswith(f"{cached}[Earlier in this chat]\n")
    assert "6 March" in reply.prompt and "March 2026\n" in reply.prompt
    assert "\nUser: I bought two kayaks.\n" in reply.prompt
    assert reply.dropped_turns == unrelated.dropped_turns


def test_indexes_count_every_message_sent(run):
    messages = [{"role": "system", "content": "Be brief."}, *chat("My kayak?", {20: "A kayak."})]
    assert run(messages, recall_tokens=50).recalled == (21,)


def test_recall_can_be_switched_off(run):
    assert run(chat("My kayak?", {20: "A kayak."}), recall_tokens=0).recalled == ()


@pytest.mark.parametrize(
    "text",
    ["Hi, how are you?", "Lovely weather!", "Gotta kayak, bye", "Work was busy.", "Explain photosynthesis."],
)
def test_small_talk_and_weak_matches_recall_nothing(run, text):
    assert run(chat(text, {20: "Hi! The weather is lovely, and I have a kayak."})).recalled == ()


@pytest.mark.parametrize(
    "text", ["How's yoga going?", "Thanks! The yoga is tomorrow.", "Yoga hurts my knee."]
)
def test_one_rare_word_is_reason_enough(run, text):
    assert 20 in run(chat(text, {20: "I took up yoga."})).recalled


def test_asking_back_makes_even_small_talk_count(run):
    assert 20 in run(chat("What did I say about the weather?", {20: "The weather is lovely."})).recalled


def test_an_answer_comes_back_with_the_question_that_drew_it_out(run):
    placed = {21: "Which instrument do you play?", 22: "The cello, since school."}
    assert run(chat("Which instrument is my own?", placed), recall_tokens=105).recalled == (21, 22)


@pytest.mark.parametrize(
    ("filler", "told", "question", "small_talk"),
    [
        (
            ["今天工作很忙。", "好的，谢谢你。"],
            "你好！我养了一只猫，名叫小白。",
            "我的猫叫什么？",
            "你好吗？",
        ),
        (
            ["仕事が忙しいです。", "そうですね。"],
            "こんにちは、妹は京都に住んでいます。",
            "妹の家はどこ？",
            "こんにちは",
        ),
        (["งานเยอะมาก", "เข้าใจแล้ว"], "ฉันเลี้ยงแมวชื่อส้ม", "แมวชื่ออะไร", "สวัสดีครับ"),
        (["Много работы.", "Понимаю."], "Привет! Мою собаку зовут Шарик.", "Что с моей собакой?", "Привет"),
    ],
)
def test_other_languages(run, filler, told, question, small_talk):
    assert 20 in run(chat(question, {20: told}, filler)).recalled
    assert run(chat(small_talk, {20: told}, filler)).recalled == ()


@pytest.mark.parametrize(
    ("question", "turn"),
    [("What is my kayak like?", 20), ("What is your kayak like?", 61), ("What is Robin's kayak like?", 20)],
)
def test_the_speaker_who_is_asked_about_comes_first(run, question, turn):
    messages = chat(
        question, {0: "Red, blue, kayak.", 20: "A red kayak.", 61: "A blue kayak."}, ["OK.", "Yes, Robin."]
    )
    messages[0]["content"] = "Red, blue."
    assert run(messages, recall_tokens=58).recalled == (turn,)


def test_a_name_that_is_talked_about_is_searched_for(run):
    placed = {20: "Biscuit is ill.", 40: "I walked Biscuit.", 60: "Biscuit sleeps."}
    assert set(placed) <= set(run(chat("How old is Biscuit?", placed)).recalled)


@pytest.mark.parametrize("day", ["on 6 March", "on March 6th, 2026", "on 2026-03-06"])
def test_a_date_picks_its_turns(run, day):
    placed = {20: "Kayak again.", 120: "Kayak trip to the lake."}
    assert run(chat(f"Was I in my kayak {day}?", placed, dated=True), recall_tokens=68).recalled == (20,)
    assert {20, 21, 22, 23} <= set(run(chat(f"What did we discuss {day}?", {}, dated=True)).recalled)


def test_a_day_is_counted_from_the_newest_message_and_only_a_question_asks_for_it(run):
    asked, told = (chat(text, {}, dated=True) for text in ("What came up last week?", "I moved last week."))
    assert run(asked).recalled and min(run(asked).recalled) >= 4 * (50 - 13)
    assert run(told).recalled == ()


@pytest.mark.parametrize("day", ["31 February", "0000-00-00", "99 May 9999", "in December", "last month"])
def test_a_day_that_cannot_be_is_no_error(run, day):
    messages = chat(f"My kayak, {day}?", {20: "A kayak."}, dated=True)
    messages[-1]["timestamp"] = "0001-01-01"
    assert 20 in run(messages).recalled


def test_facts_and_the_users_name_are_always_there(run):
    prompt = run(chat("Hi", {}), facts=["Has a dog.", "Works nights."], user_name="Robin").prompt
    assert "name is Robin.\nFacts about the user:\n- Has a dog.\n- Works nights.<|im_end|>" in prompt


def test_a_remark_brings_back_only_its_closest_matches_and_a_question_their_neighbours_too(run):
    placed = {20: "I took up yoga."}
    assert run(chat("Yoga hurts my knee.", placed)).recalled == (20,)
    for question in ("Is yoga safe?", "how often is my yoga", "Tell me about my yoga."):
        assert {19, 20, 21} <= set(run(chat(question, placed)).recalled)


def test_a_question_about_the_user_counts_though_its_words_are_small_talk(run):
    assert 20 in run(chat("What do I love?", {20: "I love sailing."})).recalled


def test_the_heading_gives_way_to_the_best_turn(run):
    reply = run(chat("Where is Ana?", {20: "Ana lives in Lisbon now."}), recall_tokens=50)
    assert "[Earlier]\nUser: Ana lives in Lisbon now.\n[Now]" in reply.prompt
