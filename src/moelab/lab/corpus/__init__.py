"""Text to train on: a built-in corpus or a user's own files, as memory-mapped tokens.

`load` finds the source. Its documents come from `django`, from `large`, or through `files`, `layout` and `formats`.
They are `split`, rid of `copies` of held-out text, encoded by a `vocabulary`, and kept as `tokens`.
"""

from moelab.lab.corpus.large import HUGE, LARGE
from moelab.lab.corpus.load import SMALL, cache_dir, load_corpus
from moelab.lab.corpus.tokens import Corpus

__all__ = ["HUGE", "LARGE", "SMALL", "Corpus", "cache_dir", "load_corpus"]
