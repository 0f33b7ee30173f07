"""The ASGI application: authenticates a request and routes it to the relay, API or console."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.errors import ApiError
from core.offload import SHORT_GIL_INTERVAL
from core.settings import KeyRole, Settings
from optimizer.lifecycle.notifications import enable_notifications
from optimizer.services.context import ServiceContext
from optimizer.services.feedback_batcher import FeedbackBatcher
from proxy import asgi, auth, tracing
from proxy.api.app import create_api
from proxy.api.dependencies import AppState
from proxy.api.health import METRICS_PATH, PROBE_PATHS
from proxy.api.openapi import OPENAPI_PATH
from proxy.api.relay_adapter import RelayAdapter
from proxy.body_budget import BodyBudget, BodyReservation
from proxy.console.app import create_console, is_console_path
from proxy.cors import CorsPolicy, is_preflight
from proxy.metrics.database_collector import DatabaseCollector
from proxy.metrics.request_metrics import Metrics
from proxy.relay.completion_log import CompletionLog
from proxy.relay.handler import Relay, is_relayed
from proxy.relay.latency_reporter import LatencyReporter
from proxy.relay.router import BackendRouter
from proxy.relay.tags import split_task_path
from proxy.relay.version_cache import VersionCache
from store.database import Database

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_UNAUTHENTICATED_PATHS = (*PROBE_PATHS, OPENAPI_PATH)
# Every other route of the API requires an admin key.
_ROLE_BY_PATH: dict[str, KeyRole] = {"/v1/feedback": "app", METRICS_PATH: "metrics"}


class App:
    def __init__(self, settings: Settings) -> None:
        self._root_path = settings.server.root_path
        self._cors_policy = CorsPolicy(settings.server.cors_origins)
        self._has_cors_origins = bool(settings.server.cors_origins)
        self._database = Database(settings.database)
        if settings.webhook.url:
            enable_notifications(self._database)
        metrics = Metrics(DatabaseCollector(self._database, settings.optimizer))
        self._authenticator = auth.Authenticator(settings.auth)
        self._body_budget = BodyBudget(settings.server.max_in_flight_mib)
        self._completion_log = CompletionLog(self._database, metrics)
        self._version_cache = VersionCache(self._database, metrics)
        self._latency_reporter = LatencyReporter(self._database)
        self._router = BackendRouter(settings)
        relay_arguments = (
            self._router,
            self._version_cache,
            self._completion_log,
            metrics,
            self._latency_reporter,
        )
        self._relay = Relay(*relay_arguments)
        self._http_app: ASGIApp = self._handle_request
        self._tracer_provider = _create_tracer_provider()
        if self._tracer_provider:
            from proxy.tracing.spans import TracedRelay, trace_requests

            tracer = self._tracer_provider.get_tracer("shotcaller")
            self._relay = TracedRelay(tracer, *relay_arguments)
            self._http_app = trace_requests(self._handle_request, tracer)
        adapter = RelayAdapter(self._version_cache, self._completion_log, self._router, metrics)
        service_context = ServiceContext(settings, self._database, adapter)
        self._app_state = AppState(
            service_context, metrics, self._router, FeedbackBatcher(service_context)
        )
        self._api = create_api(self._root_path)
        self._console = create_console(self._authenticator, service_context)
        self._api.router.lifespan_context = self._manage_lifespan

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._api(scope, receive, send)
            return
        if self._root_path:
            scope["path"] = _remove_root_path(scope["path"], self._root_path)
        await self._http_app(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservation = BodyReservation(self._body_budget)
        try:
            if is_preflight(scope):
                await self._cors_policy.respond_to_preflight(scope, send)
                return
            if self._has_cors_origins and not is_console_path(scope["path"]):
                send = self._cors_policy.admit_request(scope, send)
            await self._dispatch_request(scope, receive, send, reservation)
        except ApiError as error:
            await asgi.send_error(send, error)
        except asgi.ClientDisconnectedError:
            pass
        finally:
            reservation.release()

    async def _dispatch_request(
        self, scope: Scope, receive: Receive, send: Send, reservation: BodyReservation
    ) -> None:
        url_task, path = split_task_path(scope["path"])
        scope["path"] = path
        is_relay_request = is_relayed(scope["method"], path)
        headers, caller, body = dict(scope["headers"]), auth.ANONYMOUS_CALLER, b""
        is_console_request = not is_relay_request and is_console_path(path)
        if path not in _UNAUTHENTICATED_PATHS and not is_console_request:
            caller = self._authenticator.authenticate_request(
                headers, "app" if is_relay_request else _ROLE_BY_PATH.get(path, "admin")
            )
            try:
                body = await asgi.read_body(receive, headers, reservation)
            except asyncio.CancelledError:
                raise asgi.SHUTDOWN_ERROR from None
        if is_relay_request:
            await self._relay(
                scope,
                receive,
                send,
                asgi.RequestContext(headers, url_task, caller, reservation),
                body,
            )
            return
        scope["state"] = {
            "app_state": self._app_state,
            "body": body,
            "caller": caller,
            "reservation": reservation,
        }
        if is_console_request:
            await _call_until_shutdown(self._console, scope, receive, send)
        else:
            await _call_until_shutdown(self._api, scope, asgi.replay_body(body, receive), send)

    @asynccontextmanager
    async def _manage_lifespan(self, _api: object) -> AsyncIterator[None]:
        await self._version_cache.refresh()
        background_tasks = asyncio.gather(
            self._version_cache.poll_forever(), self._latency_reporter.report_forever()
        )
        log_writer = asyncio.create_task(self._completion_log.write_until_closed())
        # Objects loaded by now live until exit, so the garbage collector need not scan them.
        gc.freeze()
        yield
        self._completion_log.close()
        await log_writer
        background_tasks.cancel()
        with suppress(asyncio.CancelledError):
            await background_tasks
        self._router.close()
        self._database.close()
        if self._tracer_provider:
            await asyncio.to_thread(self._tracer_provider.shutdown)


def _create_tracer_provider() -> "TracerProvider | None":
    """Return None, without importing OpenTelemetry, unless `OTEL_*` variables enable tracing."""
    if not (exporter_names := tracing.get_exporter_names()):
        return None
    from proxy.tracing.provider import create_tracer_provider

    return create_tracer_provider(exporter_names)


def _remove_root_path(path: str, root_path: str) -> str:
    """Return `path` without the prefix `root_path`, which a reverse proxy may have removed."""
    if path == root_path or path.startswith(f"{root_path}/"):
        return path.removeprefix(root_path) or "/"
    return path


async def _call_until_shutdown(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Call `app`. If the server's drain timeout cancels it before it responds, send a 503."""
    has_started_response = False

    async def send_and_record(message: Message) -> None:
        nonlocal has_started_response
        await send(message)
        has_started_response = True

    try:
        with SHORT_GIL_INTERVAL:
            await app(scope, receive, send_and_record)
    except asyncio.CancelledError:
        if has_started_response:
            raise
        await asgi.send_error(send, asgi.SHUTDOWN_ERROR)
