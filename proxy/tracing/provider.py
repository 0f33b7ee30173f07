"""Builds the tracer provider from the standard `OTEL_*` variables."""

import logging
import os
from collections.abc import Iterable
from importlib.metadata import entry_points

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from core.release import get_package_version

_EXPORTER_GROUP = "opentelemetry_traces_exporter"
_OTLP_EXPORTER_BY_PROTOCOL = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}

logger = logging.getLogger(__name__)


def create_tracer_provider(exporter_names: Iterable[str]) -> TracerProvider | None:
    """Return a provider with the installed exporters among `exporter_names`, or None for none.

    A missing exporter is no error, because a cluster may set the variables for all of its pods.
    """
    installed = entry_points(group=_EXPORTER_GROUP)
    exporters = []
    for name in map(_resolve_exporter_name, exporter_names):
        if name in installed.names:
            exporters.append(installed[name].load()())
        else:
            logger.warning(
                "The span exporter %r is not installed, so it gets no spans. Install its package, "
                "or set OTEL_TRACES_EXPORTER=otlp and OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf.",
                name,
            )
    if not exporters:
        return None
    defaults = Resource({"service.name": "shotcaller", "service.version": get_package_version()})
    attributes = defaults.merge(OTELResourceDetector().detect()).attributes
    provider = TracerProvider(resource=Resource.create(attributes))
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _resolve_exporter_name(name: str) -> str:
    """Return the entry point's name. That of `otlp` depends on the protocol."""
    if name != "otlp":
        return name
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or "http/protobuf"
    ).strip()
    return _OTLP_EXPORTER_BY_PROTOCOL.get(protocol, protocol)
