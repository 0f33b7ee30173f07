"""Posts a notification to `webhook.url`. The URL is a secret, so no message names it."""

import logging
import ssl
import time
from typing import Any

import httpx

_TIMEOUT_SECONDS = 10
_MIN_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS = 1, 60
# It counts from the event, so that an outage leaves no backlog that would delay later events.
_MAX_RETRY_AGE_SECONDS = 3600
_RETRIED_CLIENT_STATUSES = (408, 429)

logger = logging.getLogger(__name__)


def deliver_notification(url: str, body: dict[str, Any]) -> None:
    """Post `body` until `url` accepts it, rejects it, or `_MAX_RETRY_AGE_SECONDS` have passed."""
    delay_seconds = _MIN_RETRY_DELAY_SECONDS
    # As for a model role, only an HTTPS URL is reached through the environment's proxy.
    with httpx.Client(
        timeout=_TIMEOUT_SECONDS,
        verify=ssl.create_default_context(),
        trust_env=url.lower().startswith("https:"),
    ) as client:
        while True:
            try:
                # The response's body is not needed, and is never read.
                with client.stream("POST", url, json=body) as response:
                    if response.is_success:
                        return
                    failure = f"HTTP {response.status_code}"
                    can_retry = (
                        response.is_server_error or response.status_code in _RETRIED_CLIENT_STATUSES
                    )
                    delay_seconds = max(delay_seconds, _parse_retry_after(response))
            except httpx.HTTPError as error:
                failure, can_retry = type(error).__name__, True
            description = f"the event {body['event']} of task {body['task']} ({failure})"
            retry_age_seconds = time.time() + delay_seconds - body["created_at"]
            if not can_retry or retry_age_seconds > _MAX_RETRY_AGE_SECONDS:
                logger.error("webhook.url did not accept %s. The event is dropped.", description)
                return
            logger.warning(
                "webhook.url did not accept %s. Retrying in %d s.", description, delay_seconds
            )
            time.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RETRY_DELAY_SECONDS)


def _parse_retry_after(response: httpx.Response) -> int:
    """Return the seconds of the Retry-After header, or 0 if it has no number."""
    try:
        return int(response.headers.get("retry-after", ""))
    except ValueError:
        return 0
