"""Connects a run to the backend that serves a model."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack

from core.affinity import rank_by_affinity
from core.errors import BackendError, RunError
from core.settings import EndpointSettings, Settings
from optimizer.llm.client import BACKEND_NAME, LLMClient
from optimizer.llm.rate_limiter import LimiterHandle
from optimizer.llm.response_cache import ResponseCache

_MAX_LISTED_MODELS = 10


def describe_model_choices(names: set[str]) -> str:
    """Return a sentence that lists `names`, truncated because a hosted API has hundreds."""
    suffix = " and more" if len(names) > _MAX_LISTED_MODELS else ""
    return f"Valid models: {', '.join(sorted(names)[:_MAX_LISTED_MODELS]) or 'none'}{suffix}."


class BackendPool:
    def __init__(
        self,
        settings: Settings,
        task_id: str,
        cache: ResponseCache,
        get_limiter_handle: Callable[[str], LimiterHandle],
        stack: AsyncExitStack,
    ) -> None:
        """`get_limiter_handle` takes a backend's name. `stack` closes the clients."""
        servers: Mapping[str, EndpointSettings] = settings.backend_servers
        self._clients = [
            LLMClient(
                BACKEND_NAME, servers[name], settings.optimizer, cache, get_limiter_handle(name)
            )
            for name in rank_by_affinity(task_id, servers)
        ]
        self._stack = stack
        self._clients_by_replicas: dict[tuple[LLMClient, ...], LLMClient] = {}

    async def connect(self) -> None:
        await asyncio.gather(*map(self._stack.enter_async_context, self._clients))

    def get_client(self, model: str, url: str = "") -> LLMClient:
        """Return the client of the task's preferred backend among those that list `model`.

        With `url`, which must be a backend's, only that backend is used.
        """
        clients = [client for client in self._clients if url in ("", client.info.url)]
        serving = tuple(client for client in clients if client.info.lists_model(model))
        if len(serving) > 1:
            if serving not in self._clients_by_replicas:
                self._clients_by_replicas[serving] = serving[0].with_replicas(serving)
            return self._clients_by_replicas[serving]
        unreachable = [client for client in clients if not client.info.context_windows]
        return (serving or unreachable or clients)[0]

    def list_model_names(self) -> set[str]:
        return {name for client in self._clients for name in client.info.context_windows}

    def select_default_model(self, active_model: str | None, teacher: str | None) -> str:
        """Return `active_model` if a backend lists it, or else the only model besides `teacher`."""
        listed = self.list_model_names()
        models = listed - {teacher, f"{teacher}:latest"}
        if active_model and active_model in models:
            return active_model
        if len(models) == 1:
            return models.pop()
        if not listed:
            raise BackendError(
                f"{self._clients[0].description} did not answer at /models, and the task names no "
                "model."
            )
        choices = describe_model_choices(models)
        if teacher:
            raise RunError(
                f"The backends serve {len(models)} models besides the teacher {teacher!r}. "
                f"Set `model` to the student. {choices}"
            )
        raise RunError(
            f"The backends serve {len(models)} models. Set `model` to the task's. {choices}"
        )
