"""Byte-level byte-pair encoding (Sennrich et al., 2016).

Bytes are spelled as the Latin-1 characters of the same number, so ids 0 to 255 are the bytes themselves.
The merges are learnt here, because `tokenizers` 1.0 has no trainers; the library applies them.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import add
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

# No merge crosses words. They are GPT-2's, with every non-ASCII byte as a letter and a bounded length.
WORD = " ?[A-Za-z\x80-\xff]{1,64}| ?[0-9]{1,3}| ?[^ \t\nA-Za-z0-9\x80-\xff]{1,64}|[ \t\n]{1,64}(?![^ \t\n])|[ \t\n]"


def learn(sample: Iterable[bytes], vocab_size: int) -> list[tuple[str, str]]:
    """Return up to `vocab_size - 256` merges, each of the most frequent pair; the lowest ids win a tie."""
    frequency = Counter(word for piece in sample for word in re.findall(WORD, piece.decode("latin-1")))
    # A word is a string with one character, chr(id), for each token, so that a merge is a `str.replace`.
    words, weights = list(frequency), list(frequency.values())
    counts: Counter[str] = Counter()
    holders: defaultdict[str, set[int]] = defaultdict(set)

    def tally(index: int, sign: int) -> list[str]:
        pairs = list(map(add, words[index], words[index][1:]))
        for pair in pairs:
            counts[pair] += sign * weights[index]
            holders[pair].add(index)
        return pairs

    for index in range(len(words)):
        tally(index, +1)
    queue = sorted((-count, pair) for pair, count in counts.items())
    spellings = [chr(byte) for byte in range(256)]
    merges = []
    while queue and len(spellings) < vocab_size:
        priority, pair = heapq.heappop(queue)
        if counts[pair] != -priority:  # earlier merges made it rarer
            if counts[pair]:
                heapq.heappush(queue, (-counts[pair], pair))
            continue
        token, created = chr(len(spellings)), set[str]()
        for index in [index for index in holders[pair] if pair in words[index]]:
            tally(index, -1)
            words[index] = words[index].replace(pair, token)
            created.update(new for new in tally(index, +1) if token in new)
        for new in created:
            heapq.heappush(queue, (-counts[new], new))
        left, right = (spellings[ord(half)] for half in pair)
        merges.append((left, right))
        spellings.append(left + right)
    return merges


def spell(merges: Iterable[Sequence[str]]) -> list[str]:
    """Each id's bytes, as Latin-1."""
    return [*map(chr, range(256)), *map("".join, merges)]


@lru_cache(1)  # so that a worker keeps its words from one job to the next
def encoder(merges: tuple[tuple[str, str], ...], dtype: np.dtype) -> Callable[[bytes], bytes]:
    """Return a function from text to ids of `dtype`, in which merge `i` makes id `256 + i`."""
    tokenizer = compiled(Tokenizer(models.BPE({spelling: id for id, spelling in enumerate(spell(merges))}, [*merges])))

    @lru_cache(2**17)  # most words recur, and looking one up is several times faster than the library
    def ids(word: str) -> bytes:
        return np.array(tokenizer.encode(word).ids, dtype).tobytes()

    return lambda text: b"".join(map(ids, re.findall(WORD, text.decode("latin-1"))))


def compiled(tokenizer: Tokenizer) -> Any:
    """From `tokenizers` 1.0 on, only a compiled tokenizer encodes."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
