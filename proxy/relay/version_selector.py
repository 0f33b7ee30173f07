"""Selects the version that a tagged request gets, and builds the request with it."""

import logging

from core.prompt.components.base import ComponentUnavailableError, RenderOptions
from core.prompt.request_builder import build_request
from core.prompt.served_version import ServedVersion
from core.prompt.skip_reason import SkipReason
from proxy.metrics.request_metrics import Metrics
from proxy.relay.response_processor import TaggedResponseProcessor
from proxy.relay.upstream import Upstream
from proxy.relay.version_cache import VersionCache

_LIVE_OPTIONS = RenderOptions(is_live=True)

logger = logging.getLogger(__name__)


class VersionSelector:
    def __init__(self, version_cache: VersionCache, metrics: Metrics) -> None:
        self._version_cache, self._metrics = version_cache, metrics
        self._last_warning = ""

    async def build_body(
        self, processor: TaggedResponseProcessor, backend: Upstream
    ) -> bytes | None:
        """Return the body with a block, or None. Set the processor's version and skip reason."""
        version = await self._select_version(processor)
        if not isinstance(version, ServedVersion):
            processor.skip_reason = version
            return None
        built = await build_request(version, processor.request, backend, _LIVE_OPTIONS)
        if built.component_error:
            self._record_component_error(built.component_error)
        processor.skip_reason = built.skip_reason
        if built.body:
            processor.version = version.number
        return built.body

    async def _select_version(
        self, processor: TaggedResponseProcessor
    ) -> ServedVersion | SkipReason:
        requested_version = processor.tags.requested_version
        if requested_version == "none":
            return SkipReason.BYPASSED
        if requested_version is not None:
            version = await self._version_cache.get_version(processor.task, requested_version)
            return version or SkipReason.UNKNOWN_VERSION
        config = self._version_cache.get_serving_config(processor.task)
        if assignment := config.assign_arm(processor.request, processor.tags):
            processor.arm, processor.assignment_key = assignment
        if processor.arm == "holdout":
            return SkipReason.HOLDOUT
        if processor.arm == "trial" and config.candidate:
            return config.candidate
        version = config.other_models.get(processor.request.model) if config.other_models else None
        version = version or config.active
        return version or SkipReason.NO_ACTIVE_VERSION

    def _record_component_error(self, error: ComponentUnavailableError) -> None:
        if error.skip_reason is SkipReason.RETRIEVAL_UNAVAILABLE:
            self._metrics.retrieval_misses.inc()
        elif error.skip_reason is SkipReason.PREDICTOR_UNAVAILABLE:
            self._metrics.predictor_misses.inc()
        if str(error) != self._last_warning:
            self._last_warning = str(error)
            logger.warning("Serving a degraded block. %s", error)
