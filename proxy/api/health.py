"""The health probes and the metrics route."""

import asyncio
from typing import Literal

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST

from core.errors import ForbiddenError, UnavailableError
from optimizer.services.schemas.base import ResponseModel
from proxy.api.dependencies import AppStateDep, CallerDep
from proxy.api.routing import create_router

PROBE_PATHS = ("/healthz", "/readyz")
METRICS_PATH = "/metrics"

router = create_router()


class HealthResponse(ResponseModel):
    """The result of a successful probe."""

    status: Literal["ok"]
    """A failed probe returns an error instead."""


@router.get("/healthz")
async def check_liveness() -> HealthResponse:
    """Check that the server is running. No key is required."""
    return HealthResponse(status="ok")


@router.get("/readyz")
async def check_readiness(app_state: AppStateDep) -> HealthResponse:
    """Check that the server is ready. With `--model`, the status is 503 until the model is loaded.
    No key is required.
    """
    if (
        app_state.service_context.settings.backend.model
        and not await app_state.router.is_reachable()
    ):
        raise UnavailableError("The model is still being downloaded or loaded.")
    return HealthResponse(status="ok")


@router.get(METRICS_PATH)
async def get_metrics(app_state: AppStateDep, caller: CallerDep) -> Response:
    """Return the metrics in the Prometheus text format. It takes a metrics key or an admin key."""
    if caller.task_prefix:
        raise ForbiddenError("Metrics cover every task. Use a key without a prefix.")
    content = await asyncio.to_thread(app_state.metrics.render)
    return Response(content, media_type=CONTENT_TYPE_LATEST)
