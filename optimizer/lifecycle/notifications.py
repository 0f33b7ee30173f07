"""Builds the webhook's notifications, and enqueues them on DBOS.

A notification commits or rolls back with the change that it reports, and one worker sends it. It
leaves the system and is not erasable, so it must contain no user's text.
"""

import html
import logging
import time
from typing import Any

from sqlalchemy.exc import DBAPIError
from sqlmodel import Session

from core import ids
from core.redactable_text import RedactableText
from optimizer.lifecycle.run_queue import enqueue_workflow, is_schema_error
from store.audit import OPTIMIZER_ACTOR_NAME, AuditActor
from store.database import Database, describe_database_error
from store.run_state import AWAITING_STATES, RunState
from store.tables import Run

# These values are stored in DBOS's tables.
NOTIFICATION_QUEUE_NAME = "notifications"
NOTIFICATION_WORKFLOW_NAME = "notification"

_ENABLED_KEY = "sends_notifications"
_CHANGE_TEMPLATES = {
    "promoted": "now serves {after} instead of {before}",
    "rolled-back": "was rolled back from {before} to {after}",
    "withdrawn": "now serves {after}, because {before} was withdrawn",
}

logger = logging.getLogger(__name__)


def enable_notifications(database: Database) -> None:
    """Make the write transactions of `database` enqueue notifications."""
    database.session_info[_ENABLED_KEY] = True


def notify_version_change(
    session: Session,
    actor: AuditActor,
    task_id: str,
    action: str,
    before: int | None,
    after: int | None,
    model: str | None = None,
) -> None:
    """Report that version `after` replaces `before`. `model` limits the change to that model."""
    change = _CHANGE_TEMPLATES[action].format(
        before=_describe_version(before), after=_describe_version(after)
    )
    scope = f", for the model {model}," if model else ""
    # An operator's reason is free text, which may quote a user.
    has_trusted_reason = actor.name == OPTIMIZER_ACTOR_NAME and actor.reason
    reason = f": {actor.reason}" if has_trusted_reason else "."
    text = f"Task {task_id}{scope} {change}. By {actor.name}{reason}"
    fields = {"version": after, "previous_version": before, "by": actor.name}
    _enqueue_notification(session, action, task_id, text, fields)


def notify_run_result(session: Session, run: Run, reason: RedactableText) -> None:
    """Report `run` if it has just failed or made a proposal."""
    if run.state is RunState.FAILED:
        event, summary = "failed", "failed"
    elif run.state in (RunState.PROPOSED, *AWAITING_STATES):
        verb = "serving" if run.rollback_of_version is None else "a rollback to"
        event, summary = "proposed", f"proposes {verb} {_describe_version(run.version)}"
    else:
        return
    text = f"Task {run.task_id}: {run.id} {summary}. {reason.redact()}"
    _enqueue_notification(
        session, event, run.task_id, text, {"version": run.version, "run": run.id}
    )


def _describe_version(number: int | None) -> str:
    return "no block" if number is None else f"version {number}"


def _enqueue_notification(
    session: Session, event: str, task_id: str, text: str, fields: dict[str, Any]
) -> None:
    if not session.info.get(_ENABLED_KEY):
        return
    body = {
        "id": ids.generate_id(ids.EVENT_PREFIX),
        "created_at": time.time(),
        "event": event,
        "task": task_id,
        # Slack reads <, > and & as markup, such as a mention of the whole channel.
        "text": html.escape(text, quote=False),
    } | fields
    try:
        enqueue_workflow(session, NOTIFICATION_QUEUE_NAME, NOTIFICATION_WORKFLOW_NAME, body)
    except DBAPIError as error:
        # A misconfigured queue must not prevent a rollback.
        if not is_schema_error(error):
            raise
        logger.warning(
            "Cannot enqueue the event %s of task %s for webhook.url: %s",
            event,
            task_id,
            describe_database_error(error),
        )
