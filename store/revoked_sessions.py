"""Queries on the console sessions that were signed out before their tokens expired."""

import time

from sqlmodel import Session, col, delete

from store.server_tables import RevokedSession


def add_revocation(session: Session, session_id: str, expires_at: float) -> None:
    session.merge(RevokedSession(id=session_id, expires_at=expires_at))


def is_revoked(session: Session, session_id: str) -> bool:
    return session.get(RevokedSession, session_id) is not None


def delete_expired(session: Session) -> None:
    session.exec(delete(RevokedSession).where(col(RevokedSession.expires_at) < time.time()))
