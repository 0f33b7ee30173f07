"""Revokes console sessions in the database, so that a sign-out applies to every replica."""

from optimizer.services.context import ServiceContext
from store import revoked_sessions

# A replica whose clock is behind accepts a token for longer, so its revocation must outlast it.
_MAX_CLOCK_SKEW_SECONDS = 3600


def revoke_session(context: ServiceContext, session_id: str, expires_at: float) -> None:
    """Revoke the session whose token expires at `expires_at`, and delete expired revocations."""
    with context.open_transaction(refresh="if_version_changed") as session:
        revoked_sessions.delete_expired(session)
        revoked_sessions.add_revocation(session, session_id, expires_at + _MAX_CLOCK_SKEW_SECONDS)


def is_session_revoked(context: ServiceContext, session_id: str) -> bool:
    with context.database.read() as session:
        return revoked_sessions.is_revoked(session, session_id)
