"""The dependencies of every service function, and the write transaction that they share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from sqlalchemy import event
from sqlmodel import Session

from core.prompt.request_builder import BackendConnection
from core.settings import Settings
from store.database import Database
from store.tables import Version


class RelayPort(Protocol):
    """The operations of the relay that services use.

    Call the blocking methods from an AnyIO worker thread, never from the event loop.
    """

    def refresh_version_cache(self) -> None:
        """Block until the relay serves what the database holds."""

    def flush_completion_log(self) -> bool:
        """Block until the queued completions are written. Return False on timeout."""

    def is_completion_log_stalled(self) -> bool:
        """Return whether the database is rejecting the completion log's writes."""

    def record_labels(self, task_id: str, source: str, label_count: int) -> None:
        """Add `label_count` to the task's label metric."""

    def record_score(self, task_id: str, version_number: int | None, score: float) -> None:
        """Add `score` to the version's live score metric."""

    async def wait_for_completion_log(self) -> bool:
        """Do as `flush_completion_log` does, on the event loop."""

    async def list_models(self) -> list[str]:
        """Return the models of all backends."""

    async def select_backend(self, model: str, task_id: str) -> BackendConnection:
        """Return the relay's connection for such a request, for its context window."""

    async def send_chat_request(self, model: str, task_id: str, body: bytes) -> tuple[int, bytes]:
        """Send `body` to the backend without logging it. Return the HTTP status and body."""


@dataclass(frozen=True)
class ServiceContext:
    settings: Settings
    database: Database
    relay: RelayPort

    @contextmanager
    def open_transaction(
        self,
        *,
        task_ids: Iterable[str] | None = None,
        is_bulk: bool = False,
        refresh: Literal["always", "if_version_changed"] = "always",
    ) -> Iterator[Session]:
        """Open a write transaction, and refresh the relay's version cache after it commits.

        Every service writes through this method, so a change to what is served takes effect before
        the service returns. `refresh="if_version_changed"` is for a hot path that can change what
        is served only by updating a `Version` row. `task_ids` is as for `Database.write`.
        """
        needs_refresh = refresh == "always"

        def detect_version_change(session: Session, *_: object) -> None:
            nonlocal needs_refresh
            needs_refresh |= any(isinstance(row, Version) for row in session.dirty)

        with (self.database.write_bulk if is_bulk else self.database.write)(task_ids) as session:
            if not needs_refresh:
                event.listen(session, "before_flush", detect_version_change)
            yield session
        if needs_refresh:
            self.relay.refresh_version_cache()
