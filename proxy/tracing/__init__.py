"""OpenTelemetry tracing. Only its submodules import the SDK, and only if tracing is enabled."""

import os

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


def get_exporter_names() -> list[str]:
    """Return the exporters that the `OTEL_*` variables select. Without any, tracing is off."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    default_names = "otlp" if any(map(os.environ.get, _ENDPOINT_VARIABLES)) else ""
    names = (os.environ.get("OTEL_TRACES_EXPORTER") or default_names).replace(",", " ").split()
    return [name for name in map(str.lower, names) if name != "none"]
