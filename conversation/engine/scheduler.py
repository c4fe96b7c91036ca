"""Decides which tokens each step runs, and which pages hold them. It knows nothing of tensors."""

from array import array
from collections import deque
from dataclasses import dataclass, field

from conversation.engine.drafts import Drafter, StepCost, choose_drafts
from conversation.engine.pages import PagePool, extend_keys
from conversation.engine.sequence import Sequence
from conversation.engine.shares import Shares
from conversation.engine.states import Held, StatePool
from conversation.kernels.operands import NO_STATE, PAGE_TOKENS, pages_for

_MOST_DRAFTING = 8  # sequences; a larger batch has no idle arithmetic to spend on guesses


@dataclass(frozen=True)
class Policy:
    max_batch: int
    chunk_tokens: int  # of prompts, in one step
    shared_chunk_tokens: int  # the same while others are decoding
    prefix_cache: bool
    draft_cost: StepCost | None  # None turns speculation off
    short_length: int | None = None  # as in ModelSpec
    clears_the_way: bool = False  # for a first token; it pays where each row of a step costs time
    chunk_pairs: int | None = None  # of queries and keys, for one prompt in a step; bounds a step's time


@dataclass(eq=False, slots=True)
class Entry:
    """A sequence and its place in the cache."""

    sequence: Sequence
    drafter: Drafter
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # as a step's table holds them
    keys: list[bytes] = field(default_factory=list)
    published: int = 0  # pages
    computed: int = 0  # tokens that are in the pages, or on their way there
    awaited_row: int | None = None  # where its next token will be, among those that are being sampled
    states: Held | None = None  # while it runs on a model with recurrent layers
    long: bool = False  # whether its keys are those of a sequence past `short_length`

    @property
    def length(self) -> int:
        return len(self.sequence.tokens) + (self.awaited_row is not None)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def lagging(self) -> bool:
        """Whether a step would have to wait for its grammar."""
        constraint = self.sequence.job.constraint
        return constraint is not None and constraint.lagging


@dataclass(slots=True)
class Chunk:
    """An entry's share of a step: its tokens from `start` to `stop`, then a draft."""

    entry: Entry
    start: int
    stop: int
    samples: bool  # false in the middle of a prompt
    draft: tuple[int, ...] = ()
    read: int = NO_STATE  # the slot of the recurrent state before it
    writes: dict[int, int] = field(default_factory=dict)  # slots for its states, by position


class Scheduler:
    def __init__(self, pool: PagePool, policy: Policy, states: StatePool | None = None) -> None:
        self.pool = pool
        self.states = states
        self.policy = policy
        self.waiting: deque[Entry] = deque()
        self.running: list[Entry] = []  # oldest first
        self.preemptions = 0
        self._cleared_the_way = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(Entry(sequence, Drafter(sequence.tokens)))

    def drop_finished(self) -> None:
        for entry in [entry for entry in self.running if entry.sequence.done]:
            self._evict(entry)
        if any(entry.sequence.done for entry in self.waiting):
            self.waiting = deque(entry for entry in self.waiting if not entry.sequence.done)

    def plan(self, most_tokens: int) -> list[Chunk]:
        """A token for each decoding sequence, and then either prompts or drafts."""
        preemptions = self.preemptions
        if self.policy.short_length:
            self._restart([entry for entry in self.running if entry.long != self._is_long(entry)])
        self._grow()
        if preemptions == self.preemptions:
            self._admit()
        ready = [entry for entry in self.running if self._wants_more(entry)]
        ready = self._clear_the_way([entry for entry in ready if not entry.lagging] or ready)
        chunks, prompts = list[Chunk](), list[Entry]()
        for entry in ready:
            if (uncomputed := entry.uncomputed) > 1:
                prompts.append(entry)
            elif uncomputed == 1 and len(chunks) < most_tokens:
                chunks.append(self._chunk(entry, 1, samples=True))
        if prompts:
            budget = self.policy.shared_chunk_tokens if chunks else self.policy.chunk_tokens
            return chunks + self._prompt_chunks(prompts, min(budget, most_tokens - len(chunks)))
        if all(entry.awaited_row is None for entry in ready):
            self._add_drafts(chunks, most_tokens - len(chunks))
        return chunks

    def would_draft(self) -> bool:
        """Whether the tokens known so far promise a draft that is worth a wait for the next one."""
        running = self.running
        if len(running) > _MOST_DRAFTING:
            return False
        return all(entry.uncomputed == 1 for entry in running) and any(self._drafts(running))

    def publish(self, entry: Entry, tokens: int) -> None:
        """Lets others find the pages of an entry's first tokens, now that they have given sound logits."""
        full = min(tokens // PAGE_TOKENS, len(entry.pages))
        if self.policy.prefix_cache and full > entry.published:
            _extend_keys(entry)
            for index in range(entry.published, full):
                self.pool.publish(entry.pages[index], entry.keys[index])
            entry.published = full
            if self.states and entry.states:
                self.states.publish(entry.states, entry.keys, full * PAGE_TOKENS)

    def abandon(self, chunks: list[Chunk]) -> None:
        """After a failed step, each sequence that was overwriting its state goes back to a snapshot."""
        self._restart([chunk.entry for chunk in chunks if chunk.read in chunk.writes.values()])

    def _restart(self, entries: list[Entry]) -> None:
        for entry in [entry for entry in reversed(self.running) if entry in entries]:
            self.waiting.appendleft(self._evict(entry))
            self.preemptions += 1

    def _is_long(self, entry: Entry) -> bool:
        """Its last token is never run, so that one doesn't count."""
        length = entry.length - (not self._wants_more(entry))
        return self.policy.short_length is not None and length > self.policy.short_length

    def _grow(self) -> None:
        """Finds a page for each next token. The newest sequences give theirs up, and start again later."""
        for entry in self.running:  # preemption only ever shortens the list from its end
            if entry.length > len(entry.pages) * PAGE_TOKENS and self._wants_more(entry):
                while entry.pages and not self.pool.available:
                    self.waiting.appendleft(self._evict(self.running[-1]))
                    self.preemptions += 1
                if entry.pages:
                    entry.pages.extend(self.pool.take(1))

    def _admit(self) -> None:
        """Whoever holds the fewest seats goes first, and among equals the earliest.

        One whose next page another is filling waits for it, and keeps its seat.
        """
        if not self.waiting:
            return
        followers: list[Entry] = []
        shares, preemptions = Shares(entry.sequence for entry in self.running), self.preemptions
        # One that has just been preempted may have a token on its way, so it can't start again in this step.
        while self.waiting and preemptions == self.preemptions:
            entry = min(self.waiting, key=lambda entry: shares.load(entry.sequence))
            if len(self.running) + len(followers) >= self.policy.max_batch and shares.load(entry.sequence)[1]:
                break
            keys = self._reusable_keys(entry)
            found = self.pool.find(keys)
            if len(found) < len(keys) and self._is_coming(len(found), keys[len(found)]):
                followers.append(entry)
            else:
                reused = found[: self.states.resumable(keys[: len(found)])] if self.states else found
                if not self._make_room_for(entry, reused, len(followers)):
                    break
                self._start(entry, reused, len(found))
            self.waiting.remove(entry)
            shares.add(entry.sequence)
        self.waiting.extendleft(reversed(followers))

    def _make_room_for(self, entry: Entry, found: list[int], followers: int) -> bool:
        """A call that has no seat takes one, and pages, from the newest sequences of whoever has most."""
        while len(self.running) + followers >= self.policy.max_batch or not self._has_room_for(entry, found):
            shares = Shares(each.sequence for each in self.running)
            givers = [each for each in self.running if shares.gives_way(each.sequence, entry.sequence)]
            if not givers or shares.load(entry.sequence)[1]:
                return False
            self._restart([max(reversed(givers), key=lambda each: shares.load(each.sequence))])
        return True

    def _clear_the_way(self, ready: list[Entry]) -> list[Entry]:
        """For a lone short prompt, long prompts and those with many seats sit a step out, but never two."""
        cleared, self._cleared_the_way = self._cleared_the_way, False
        if cleared or not self.policy.clears_the_way:
            return ready
        starting = [entry for entry in ready if not entry.sequence.has_begun and entry.awaited_row is None]
        if not starting:
            return ready
        shares, short = Shares(entry.sequence for entry in self.running), self.policy.shared_chunk_tokens
        lone = [
            one.sequence for one in starting if one.uncomputed <= short and shares.load(one.sequence)[1] == 1
        ]
        if not lone:
            return ready
        first = min(lone, key=shares.load)
        staying = [
            one for one in ready if one.uncomputed <= short and not shares.gives_way(one.sequence, first)
        ]
        self._cleared_the_way = len(staying) < len(ready)
        return staying

    def _reusable_keys(self, entry: Entry) -> list[bytes]:
        if entry.long != self._is_long(entry):
            entry.long, entry.keys = not entry.long, []
        if self.policy.prefix_cache:
            _extend_keys(entry)
        return entry.keys[: (entry.length - 1) // PAGE_TOKENS]  # the last token is run for its logits

    def _is_coming(self, index: int, key: bytes) -> bool:
        return any(
            other.published <= index < min(len(other.keys), other.length // PAGE_TOKENS)
            and other.keys[index] == key
            for other in self.running
        )

    def _has_room_for(self, entry: Entry, found: list[int]) -> bool:
        """A page is left for each running sequence, or the newcomer would be preempted at once."""
        needed = pages_for(entry.length) - len(found) + self.pool.count_idle(found)
        return needed + len(self.running) <= self.pool.available and (
            not self.states or self.states.can_admit
        )

    def _start(self, entry: Entry, found: list[int], known_pages: int) -> None:
        """`known_pages` is how far another sequence had the same tokens, with a snapshot or without."""
        if self.states:
            shared = (
                known_pages * PAGE_TOKENS,
                entry.sequence.job.public_tokens,
                *entry.sequence.job.shared_prefixes,
            )
            entry.states = self.states.admit(entry.keys[: len(found)], entry.length, shared)
        self.pool.hold(found)
        entry.pages.extend(found + self.pool.take(pages_for(entry.length) - len(found)))
        entry.published, entry.computed = len(found), len(found) * PAGE_TOKENS
        self.running.append(entry)
        entry.sequence.start(entry.computed)

    def _evict(self, entry: Entry) -> Entry:
        self.running.remove(entry)
        self.pool.release(entry.pages.tolist())
        if self.states and entry.states:
            self.states.release(entry.states)
        entry.pages, entry.published, entry.computed, entry.states = array("i"), 0, 0, None
        return entry

    def _prompt_chunks(self, prompts: list[Entry], budget: int) -> list[Chunk]:
        """Shortest first, so that a long prompt holds up no short one. The oldest always gets a share."""
        shares = {prompts[0]: min(budget // 4, prompts[0].uncomputed)}
        budget -= shares[prompts[0]]
        for entry in sorted(prompts, key=lambda entry: entry.uncomputed):
            more = min(budget, entry.uncomputed - shares.setdefault(entry, 0))
            shares[entry] += more
            budget -= more
        most = self.policy.chunk_pairs
        if most:  # far into a long prompt, attention would make a whole chunk hold up every newcomer
            shares = {
                entry: min(share, most // max(entry.computed, 1) or 1) for entry, share in shares.items()
            }
        return [self._chunk(entry, n, samples=n == entry.uncomputed) for entry, n in shares.items() if n]

    def _drafts(self, entries: list[Entry]) -> list[tuple[int, ...]]:
        if self.policy.draft_cost is None or not 0 < len(entries) <= _MOST_DRAFTING:
            return []
        # A grammar says what is allowed one token at a time.
        limits = [0 if entry.sequence.job.constraint else entry.sequence.room - 1 for entry in entries]
        drafters = [(entry.drafter, limit) for entry, limit in zip(entries, limits, strict=True)]
        return choose_drafts(drafters, self.policy.draft_cost)

    def _add_drafts(self, chunks: list[Chunk], most_tokens: int) -> None:
        for chunk, draft in zip(chunks, self._drafts([chunk.entry for chunk in chunks]), strict=False):
            pages = chunk.entry.pages
            room = (len(pages) + self.pool.available) * PAGE_TOKENS - chunk.stop
            if self.policy.short_length and not chunk.entry.long:
                room = min(room, self.policy.short_length - chunk.stop)
            chunk.draft = draft[: min(room, most_tokens)]
            if self.states and chunk.entry.states:
                slots = self.states.plan_draft(chunk.entry.states, chunk.stop, len(chunk.draft))
                chunk.draft, chunk.writes = chunk.draft[: len(slots)], chunk.writes | slots
            most_tokens -= len(chunk.draft)
            pages.extend(self.pool.take(max(pages_for(chunk.stop + len(chunk.draft)) - len(pages), 0)))

    @staticmethod
    def _wants_more(entry: Entry) -> bool:
        """False while its last token is being sampled."""
        return entry.sequence.room > (entry.awaited_row is not None)

    def _chunk(self, entry: Entry, tokens: int, samples: bool) -> Chunk:
        chunk = Chunk(entry, entry.computed, entry.computed + tokens, samples)
        if self.states and entry.states:
            chunk.read, chunk.writes = self.states.plan(entry.states, chunk.start, chunk.stop)
        return chunk


def _extend_keys(entry: Entry) -> None:
    job = entry.sequence.job
    extend_keys(
        entry.keys, entry.sequence.tokens, f"{entry.long:d}{job.cache_salt}", job.owner, job.public_tokens
    )
