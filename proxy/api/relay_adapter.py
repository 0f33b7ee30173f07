"""Implements the services' `RelayPort` with the relay's components."""

from dataclasses import dataclass

from anyio import from_thread

from core.http.client import JSON_CONTENT_TYPE
from proxy.metrics.request_metrics import Metrics
from proxy.relay.completion_log import CompletionLog
from proxy.relay.router import BackendRouter, send_with_failover
from proxy.relay.upstream import Upstream
from proxy.relay.version_cache import VersionCache


@dataclass(frozen=True)
class RelayAdapter:
    version_cache: VersionCache
    completion_log: CompletionLog
    router: BackendRouter
    metrics: Metrics

    def refresh_version_cache(self) -> None:
        from_thread.run(self.version_cache.refresh)

    def flush_completion_log(self) -> bool:
        return from_thread.run(self.completion_log.wait_until_flushed)

    def is_completion_log_stalled(self) -> bool:
        return self.completion_log.is_stalled

    def record_labels(self, task_id: str, source: str, label_count: int) -> None:
        self.metrics.record_labels(task_id, source, label_count)

    def record_score(self, task_id: str, version_number: int | None, score: float) -> None:
        self.metrics.record_score(task_id, version_number, score)

    async def wait_for_completion_log(self) -> bool:
        return await self.completion_log.wait_until_flushed()

    async def list_models(self) -> list[str]:
        return await self.router.list_models()

    async def select_backend(self, model: str, task_id: str) -> Upstream:
        return (await self.router.select_backends(model, task_id))[0]

    async def send_chat_request(self, model: str, task_id: str, body: bytes) -> tuple[int, bytes]:
        backends = await self.router.select_backends(model, task_id)
        response = await send_with_failover(
            backends, "POST", "/chat/completions", [JSON_CONTENT_TYPE], body
        )
        if response.connection:
            response.connection.release()
        return response.status, response.body
