"""Applies the embedding model to many texts on threads, within a time limit."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from core.threads import run_in_daemon_thread

Item = TypeVar("Item")
Encoded = TypeVar("Encoded")

_BATCH_SIZE = 25
# A host without internet access loses half a minute on each attempt to download a model.
_DOWNLOAD_RETRY_SECONDS = 24 * 3600

logger = logging.getLogger(__name__)
_failure_times: dict[str, float] = {}


class EmbeddingUnavailableError(Exception):
    """The embedding model could not be loaded in time."""


async def encode_in_batches(
    embedding_model: str,
    encode: Callable[[Item], Encoded],
    items: Sequence[Item],
    timeout_seconds: float,
) -> list[Encoded]:
    """Return the results for as many leading `items` as the time allows, and at least some."""
    from core.retrieval.embedding import is_model_local

    failed_at = _failure_times.get(embedding_model)
    is_recent_failure = failed_at and time.monotonic() < failed_at + _DOWNLOAD_RETRY_SECONDS
    if is_recent_failure and not is_model_local(embedding_model):
        raise EmbeddingUnavailableError
    results: list[Encoded] = []
    try:
        async with asyncio.timeout(timeout_seconds if embedding_model else None):
            for start in range(0, len(items), _BATCH_SIZE):
                batch = map(encode, items[start : start + _BATCH_SIZE])
                results += await asyncio.wrap_future(run_in_daemon_thread(partial(list, batch)))
    except Exception as error:
        if not embedding_model:
            raise
        if not results or not isinstance(error, TimeoutError):
            logger.warning("Cannot load the embedding model %s: %r", embedding_model, error)
            _failure_times[embedding_model] = time.monotonic()
            raise EmbeddingUnavailableError from None
    return results
