from conversation.engine.pages import PagePool, extend_keys


def keys_of(tokens, salt=""):
    keys = []
    extend_keys(keys, tokens, salt)
    return keys


def fill(pool, tokens):
    keys = keys_of(tokens)
    pages = pool.take(len(keys))
    for page, key in zip(pages, keys, strict=True):
        pool.publish(page, key)
    pool.release(pages)
    return keys


def test_a_key_stands_for_the_salt_and_every_token_before_it():
    tokens = list(range(50))
    keys = keys_of(tokens)
    grown = keys_of(tokens[:20])
    extend_keys(grown, tokens, "")
    assert grown == keys and len(keys) == 3
    assert not set(keys) & {*keys_of([9, *tokens[1:]]), *keys_of(tokens, "\ud800"), *keys_of(tokens[16:])}


def test_the_least_recently_used_sequence_is_evicted_from_its_end():
    pool = PagePool(6, kept=6)
    first, second = fill(pool, [1] * 48), fill(pool, [2] * 48)
    pool.hold(pool.find(first))
    pool.release(pool.find(first))
    pool.take(2)
    assert (len(pool.find(first)), len(pool.find(second))) == (3, 1)


def test_a_shared_page_is_in_use_until_its_last_holder_lets_go():
    pool = PagePool(2, kept=2)
    pages = pool.find(fill(pool, [1] * 16))
    pool.hold(pages)
    pool.hold(pages)
    pool.release(pages)
    assert pool.available == 1 and pool.take(1) != pages
    pool.release(pages)
    assert pool.take(1) == pages


def test_no_more_memory_is_touched_than_is_needed():
    pool = PagePool(100, kept=4)
    pool.release(pool.take(2))
    blank = pool.take(2)
    assert sorted(blank) == [0, 1]
    pool.release(blank)
    for token in range(20):
        assert max(pool.find(fill(pool, [token] * 32))) < 4
    assert sorted(pool.take(100)) == list(range(100))
