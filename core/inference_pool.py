"""Loads components' models on first use, and applies them without blocking an event loop."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from core.fair_executor import FairExecutor
from core.threads import run_in_daemon_thread

Result = TypeVar("Result")

_LOAD_RETRY_SECONDS = 60
# Live requests that arrive just after a promotion or a start wait this long for the download.
_LOAD_TIMEOUT_SECONDS = 3
# Under overload a request waits its turn, since its block is proven and its fallback is not.
_QUEUE_TIMEOUT_SECONDS = 20
_MAX_LOADED_BYTES = 128 * 1024 * 1024
# With word features alone, a shorter input takes less time than a handover to a thread.
_MAX_INLINE_CHARACTERS = 2000


class _SizedModel(Protocol):
    @property
    def byte_count(self) -> int: ...


Model = TypeVar("Model", bound=_SizedModel, covariant=True)


class StoredModel(Protocol[Model]):
    """It is cached by identity under a weak reference, so the loaded model must not refer to it."""

    @property
    def embedding_model(self) -> str: ...

    def load_model(self) -> Model: ...


@dataclass(frozen=True)
class _EncoderLoad:
    future: Future[None]
    started_at: float
    is_retry: bool

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self.started_at


class InferencePool:
    def __init__(self) -> None:
        self._encoder_loads: dict[str, _EncoderLoad] = {}
        self._models: WeakKeyDictionary[StoredModel[Any], Any] = WeakKeyDictionary()
        self._use_times: WeakKeyDictionary[StoredModel[Any], float] = WeakKeyDictionary()
        self._load_lock = threading.Lock()
        self._executor = FairExecutor(2, "inference")

    def start_encoder_load(self, embedding_model: str) -> _EncoderLoad:
        """Start to load `embedding_model`, unless it is loaded or failed to load recently."""
        load = self._encoder_loads.get(embedding_model)
        has_failed = load and load.future.done() and load.future.exception()
        if load is None or (has_failed and load.age_seconds > _LOAD_RETRY_SECONDS):
            # A download can hang, and must not block the models that use word features only.
            future = run_in_daemon_thread(partial(_load_encoder, embedding_model))
            load = _EncoderLoad(future, time.monotonic(), load is not None)
            self._encoder_loads[embedding_model] = load
        return load

    def has_encoder_failed(self, embedding_model: str) -> bool:
        """Return whether the latest finished load of `embedding_model` raised an error."""
        load = self.start_encoder_load(embedding_model)
        return load.future.exception() is not None if load.future.done() else load.is_retry

    async def apply_model(
        self,
        stored: StoredModel[Model],
        function: Callable[[Model, str], Result],
        text: str,
        *,
        is_live: bool,
    ) -> Result:
        """Call `function` with the loaded model and `text`. Each model has a queue of its own.

        With `is_live`, raise `TimeoutError` instead of delaying the request without a limit.
        """
        self._use_times[stored] = time.monotonic()
        if stored.embedding_model:
            await self._wait_for_encoder(stored.embedding_model, is_live)
        elif len(text) <= _MAX_INLINE_CHARACTERS and (model := self._models.get(stored)):
            return function(model, text)
        future = self._executor.submit(id(stored), lambda: function(self._get_model(stored), text))
        async with asyncio.timeout(_QUEUE_TIMEOUT_SECONDS if is_live else None):
            return await asyncio.wrap_future(future)

    async def _wait_for_encoder(self, embedding_model: str, is_live: bool) -> None:
        load = self.start_encoder_load(embedding_model)
        if not load.future.done():
            timeout_seconds = 0 if load.is_retry else _LOAD_TIMEOUT_SECONDS - load.age_seconds
            async with asyncio.timeout(timeout_seconds if is_live else None):
                await asyncio.wrap_future(load.future)
        elif not is_live and load.future.exception():
            # A run must not wait for the retry interval, if the model has just been restored.
            del self._encoder_loads[embedding_model]
            await asyncio.wrap_future(self.start_encoder_load(embedding_model).future)
        else:
            load.future.result()

    def _get_model(self, stored: StoredModel[Model]) -> Model:
        model: Model | None = self._models.get(stored)
        if model is None:
            with self._load_lock:
                limit_blas_threads()
                model = self._models[stored] = self._models.get(stored) or stored.load_model()
                self._evict_least_recent()
        return model

    def _evict_least_recent(self) -> None:
        total_bytes = 0
        newest_first = sorted(self._models.items(), key=lambda pair: -self._use_times[pair[0]])
        for index, (stored, model) in enumerate(newest_first):
            total_bytes += model.byte_count
            if index and total_bytes > _MAX_LOADED_BYTES:
                del self._models[stored]


INFERENCE_POOL = InferencePool()
"""The process's only pool, so that all tasks share its threads and its memory limit."""


def limit_blas_threads() -> None:
    """Idle BLAS threads spin on cores that the relay or the backend needs."""
    import numpy  # noqa: F401 - only libraries that are loaded can be limited

    _limit_loaded_libraries("scipy.linalg" in sys.modules)


@cache
def _limit_loaded_libraries(_has_scipy: bool) -> None:
    """Scanning the loaded libraries takes milliseconds, and only SciPy adds another BLAS."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, "blas")


def _load_encoder(embedding_model: str) -> None:
    from core.retrieval import embedding

    embedding.load_token_encoder(embedding_model)
