"""Tests whether a model still gives the responses that earlier runs cached."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

SAMPLE_SIZE = 6
_MAX_SAMPLE_SIZE = 12
_STALE_EVIDENCE = 2
# A cached output is an outlier if it is this many times as far from two new outputs as they are
# from each other.
_OUTLIER_DISTANCE_RATIO = 1.5

Outputs = Sequence[str]


class StalenessCheck:
    """A sequential test on the first cache hits of one group of requests.

    An output that differs from the cached one is requested a second time. With new weights the two
    new outputs agree. With sampling or batching noise, a new output is as likely to be the outlier
    as the cached one, so that counts as evidence against staleness.
    """

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        """Held during each sample, so that concurrent hits wait for the result."""
        self._sample_count = self._evidence = 0

    @property
    def is_stale(self) -> bool:
        return self._evidence >= _STALE_EVIDENCE

    @property
    def has_passed(self) -> bool:
        sample_size = _MAX_SAMPLE_SIZE if self._evidence > 0 else SAMPLE_SIZE
        return self._sample_count >= sample_size and not self.is_stale

    async def add_sample(
        self, cached: Outputs, first: Outputs, resend: Callable[[], Awaitable[Outputs]]
    ) -> None:
        """Compare the `cached` outputs of a request with `first`, which were just received."""
        if first_distance := _compute_distance(cached, first):
            second = await resend()
            second_distance = _compute_distance(cached, second)
            noise = _compute_distance(first, second)
            if min(first_distance, second_distance) > _OUTLIER_DISTANCE_RATIO * noise:
                self._evidence += 1
            elif min(first_distance, noise) > _OUTLIER_DISTANCE_RATIO * second_distance:
                self._evidence -= 1
        self._sample_count += 1


def _compute_distance(left: Outputs, right: Outputs) -> float:
    """Return the Jaccard distance between the multisets of words, from 0 to 1."""
    left_words, right_words = (Counter(" ".join(outputs).split()) for outputs in (left, right))
    union_size = (left_words | right_words).total()
    return 1 - (left_words & right_words).total() / union_size if union_size else 0
