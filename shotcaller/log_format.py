"""Configures the log of a process, as lines of text or of JSON on standard error."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

_PROJECT_PACKAGES = ("shotcaller", "proxy", "optimizer", "store", "core")


class _RedactingFormatter(logging.Formatter):
    """Formats tracebacks without the exception message, which may contain user text or a key."""

    def formatException(self, ei: Any) -> str:  # noqa: N802 - overrides logging.Formatter
        frames = "".join(traceback.format_tb(ei[2]))
        return f"Traceback (most recent call last):\n{frames}{ei[0].__name__}"


class _JsonFormatter(_RedactingFormatter):
    """Formats a record as one JSON object, with the members of its `fields` attribute."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[0]:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logging(log_format: str = "text", level: str = "info") -> None:
    """Apply the settings `logging.format` and `logging.level`, replacing any earlier ones."""
    handler = logging.StreamHandler()
    handler.setLevel(level.upper())
    handler.setFormatter(
        _JsonFormatter()
        if log_format == "json"
        else _RedactingFormatter("%(asctime)s %(levelname)s %(message)s")
    )
    # Libraries stay at WARNING: below it they log SQL parameters, and URLs such as `webhook.url`.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in _PROJECT_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
    # DBOS writes in its own format, with exception messages, unless its logger has a handler.
    logging.getLogger("dbos").handlers = [logging.NullHandler()]
