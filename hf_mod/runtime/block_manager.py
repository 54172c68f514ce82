"""Which sequence has which blocks of the pool, and the prefix cache: a full block can be found again by its hash."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from heapq import heappop, heappush

from hf_mod.runtime.kv_pool import KVPool
from hf_mod.runtime.sequence import Sequence

MOST_SKIMS, REMEMBERED_SKIMS = 2, 1024  # of one text, and texts
SKIM_MARK = 512  # a text is known by its tokens up to a multiple of this, some way past those that are cached


class BlockManager:
    """A block is in use, idle in the prefix cache, or free. The pool grows to its limit before any is evicted."""

    def __init__(self, pool: KVPool, prefix_caching: bool = True) -> None:
        self.pool, self.size, self.prefix_caching = pool, pool.block_size, prefix_caching
        self.users: Counter[int] = Counter()
        self.idle: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first
        self.free: list[int] = list(range(pool.blocks))  # a heap, so that memory is reused before more is touched
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self.skims: dict[bytes, int] = {}

    def admit(self, sequence: Sequence, headroom: int) -> bool:
        """Give it blocks for all its tokens, cached ones where there are any, if `headroom` more are then left."""
        hits = self._hits(sequence)
        needed = -(-len(sequence.token_ids) // self.size) - len(hits)
        if not self._has(needed, sum(block in self.idle for block in hits), headroom):
            return False
        self._adopt(sequence, hits)
        sequence.blocks += self._take(needed)
        return True

    def extend(self, sequence: Sequence, drafted: int = 0) -> bool:
        """Give it slots for its newest token and so many more, if they are to be had."""
        if (needed := -(-(len(sequence.token_ids) + drafted) // self.size) - len(sequence.blocks)) > 0:
            if not self._has(needed):
                return False
            sequence.blocks += self._take(needed)
        return True

    def catch_up(self, sequence: Sequence) -> None:
        """Swap its blank blocks for any that another sequence has filled since it was admitted."""
        self._adopt(sequence, self._hits(sequence))

    def next_hash(self, sequence: Sequence) -> bytes | None:
        """That of the block that it would compute next, if it could take that block from another sequence."""
        index, within = divmod(sequence.computed, self.size)
        # The last token always runs, for its logits.
        shareable = self.prefix_caching and not within and sequence.remaining > self.size and not sequence.scores_prompt
        return self._hash(sequence, index) if shareable and sequence.unread is None else None

    def may_skim(self, sequence: Sequence) -> bool:
        """A text that has been skimmed a few times is worth one pass at full depth, which all later requests share."""
        if not self.prefix_caching or len(sequence.token_ids) < self.size:
            return True
        mark = ((sequence.computed + SKIM_MARK // 4) // SKIM_MARK + 1) * SKIM_MARK
        key = self._hash(sequence, min(mark, len(sequence.token_ids) - self.size) // self.size)
        self.skims[key] = self.skims.pop(key, 0) + 1
        if len(self.skims) > REMEMBERED_SKIMS:
            del self.skims[next(iter(self.skims))]
        return self.skims[key] <= MOST_SKIMS

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """So many more of its tokens have run. Each block that they have filled joins the prefix cache."""
        start, sequence.computed = sequence.computed, sequence.computed + tokens
        reading = sequence.reading
        exact = min(sequence.computed, reading.exact) if reading and sequence.is_skimmed else sequence.computed
        for index in range(start // self.size, exact // self.size) if self.prefix_caching else ():
            key, block = self._hash(sequence, index), sequence.blocks[index]
            if self.by_hash.setdefault(key, block) == block:
                self.hash_of[block] = key

    def release(self, sequence: Sequence) -> None:
        """A later block is of no use without the earlier ones, so it is evicted before them."""
        for block in reversed(sequence.blocks):
            self._drop(block)
        sequence.blocks, sequence.hashes, sequence.computed = [], [], 0

    def forget(self) -> None:
        """Empty the prefix cache."""
        for block in self.idle:
            heappush(self.free, block)
        self.idle, self.by_hash, self.hash_of, self.skims = OrderedDict(), {}, {}, {}

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """It covers the block's tokens, its parent, and all else that its keys and values depend on."""
        hashes, routing = sequence.hashes, sequence.routing
        while len(hashes) <= index:
            start, end = len(hashes) * self.size, (len(hashes) + 1) * self.size
            parent = hashes[-1] if hashes else _root(sequence)
            tokens = array("q", sequence.token_ids[start:end]).tobytes()
            hashes.append(hashlib.sha256(parent + tokens + routing.block_key(start, end)).digest())
        return hashes[index]

    def _hits(self, sequence: Sequence) -> list[int]:
        """The cached blocks that follow on from what it has computed."""
        hits: list[int] = []
        if self.next_hash(sequence) is not None:
            for index in range(sequence.computed // self.size, (len(sequence.token_ids) - 1) // self.size):
                if (block := self.by_hash.get(self._hash(sequence, index))) is None:
                    break
                hits.append(block)
        return hits

    def _adopt(self, sequence: Sequence, hits: list[int]) -> None:
        if not hits:
            return
        first = sequence.computed // self.size
        for block in hits:
            self.users[block] += 1
            self.idle.pop(block, None)
        for blank in sequence.blocks[first : first + len(hits)]:
            self._drop(blank)
        sequence.blocks[first : first + len(hits)] = hits
        sequence.computed += len(hits) * self.size
        sequence.cached_tokens += max(0, sequence.computed - sequence.accounted)  # not what it ran before a preemption
        self.pool.account(sequence, sequence.computed)

    def _has(self, needed: int, revived: int = 0, headroom: int = 0) -> bool:
        """Whether so many blocks can be taken, once `revived` idle ones are in use again."""
        had, available = self.pool.blocks, len(self.free) + len(self.idle) - revived
        if needed + headroom > available + self.pool.most_blocks - had:
            return False
        if needed > len(self.free):
            self.pool.grow(had + needed - len(self.free))
            self.free += range(had, self.pool.blocks)
        return needed <= available + self.pool.blocks - had

    def _take(self, count: int) -> list[int]:
        """In rising order: attention reads neighbouring blocks as one."""
        blocks = [heappop(self.free) if self.free else self._evict() for _ in range(count)]
        self.users.update(blocks)
        return sorted(blocks)

    def _evict(self) -> int:
        block = self.idle.popitem(last=False)[0]
        del self.by_hash[self.hash_of.pop(block)]
        return block

    def _drop(self, block: int) -> None:
        self.users[block] -= 1
        if not self.users[block]:
            del self.users[block]
            if block in self.hash_of:
                self.idle[block] = None
            else:
                heappush(self.free, block)


def _root(sequence: Sequence) -> bytes:
    return hashlib.sha256(
        ascii((sequence.cache_salt, sequence.long_rope, sequence.routing.held_budget)).encode()
    ).digest()
