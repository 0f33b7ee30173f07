"""Authenticates callers by API key or, if no key is configured, by a loopback Host header."""

import hmac
import ipaddress
import secrets
import time
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from urllib.parse import urlsplit

from core.errors import ForbiddenError, SetupError, UnauthorizedError
from core.settings import AuthSettings, KeyRole, Settings

SESSION_TTL_SECONDS = 12 * 3600
_ROLE_DESCRIPTIONS = {
    "app": "The app key is for inference and feedback.",
    "metrics": "The metrics key is only for GET /metrics.",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def validate_exposure(settings: Settings) -> None:
    """Raise `SetupError` if other machines or all web pages could call the server without a key."""
    if settings.auth.enabled:
        return
    fix = "Set SHOTCALLER_AUTH__ADMIN_KEY and SHOTCALLER_AUTH__APP_KEY."
    if not is_loopback(settings.server.host):
        raise SetupError(f"Listening on {settings.server.host!r} needs keys. {fix}")
    if "*" in settings.server.cors_origins:
        raise SetupError(f"The origin '*' in server.cors_origins needs keys. {fix}")


@dataclass(frozen=True)
class Caller:
    """An authenticated client. It may access only tasks whose ids start with `prefix`."""

    name: str
    role: KeyRole
    task_prefix: str = ""

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    def can_access(self, task: str) -> bool:
        return task.startswith(self.task_prefix)

    def require_access(self, task: str) -> str:
        """Return `task`, or raise `ForbiddenError` if this caller may not access it."""
        if not self.can_access(task):
            raise ForbiddenError(
                f"This key is for tasks whose ids start with {self.task_prefix!r}."
            )
        return task


@dataclass(frozen=True)
class ConsoleSession:
    """One sign-in to the console."""

    id: str
    expires_at: int
    caller: Caller


ANONYMOUS_CALLER = Caller("anyone", "app")
_LOCALHOST_CALLER = Caller("localhost", "admin")


class Authenticator:
    def __init__(self, auth: AuthSettings) -> None:
        self._credentials = [
            (
                sha256(key_settings.key.encode()).digest(),
                Caller(name, key_settings.role, key_settings.prefix),
            )
            for name, key_settings in auth.keys_by_name.items()
        ]

    def authenticate_request(self, headers: dict[bytes, bytes], required_role: KeyRole) -> Caller:
        """Return the caller that the bearer token identifies. An admin has every role."""
        if not self._credentials:
            _require_local_same_origin(headers)
            return _LOCALHOST_CALLER
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        _, caller = self._verify_key(key if scheme.lower() == b"bearer" else b"", required_role)
        return caller

    def create_session_token(self, key: str) -> str:
        """Return a signed console session token for the admin key `key`.

        Every replica accepts the token until it expires, it is revoked or the key is removed.
        """
        key_digest, _ = self._verify_key(key.encode(), "admin")
        expires_at = int(time.time()) + SESSION_TTL_SECONDS
        return _sign_session_token(key_digest, f"{expires_at}.{secrets.token_hex(16)}")

    def verify_session_token(self, session_token: str) -> ConsoleSession | None:
        """Return the token's session, or None if the token is invalid or has expired.

        This does not check whether the session is revoked, which needs the database.
        """
        payload = session_token.rpartition(".")[0]
        expires_at, _, session_id = payload.partition(".")
        for key_digest, caller in self._credentials:
            is_signature_valid = hmac.compare_digest(
                session_token.encode(), _sign_session_token(key_digest, payload).encode()
            )
            is_valid = is_signature_valid and caller.is_admin and session_id
            if is_valid and int(expires_at) > time.time():
                return ConsoleSession(session_id, int(expires_at), caller)
        return None

    def authenticate_browser(
        self, headers: dict[bytes, bytes], session: ConsoleSession | None, *, is_mutation: bool
    ) -> Caller:
        """Return the admin caller of a console request, from its bearer token or `session`.

        `is_mutation` marks a request that modifies state, which must not be cross-origin.
        """
        if not self._credentials or headers.get(b"authorization", b"").lower().startswith(
            b"bearer"
        ):
            return self.authenticate_request(headers, "admin")
        if is_mutation and _is_cross_origin(headers):
            raise ForbiddenError("Cross-origin requests cannot make changes.")
        if session is None:
            raise UnauthorizedError("Sign in with an admin key.")
        return session.caller

    def _verify_key(self, key: bytes, required_role: KeyRole) -> tuple[bytes, Caller]:
        """Return the digest of `key` and its caller. Raise if it is unknown or lacks the role."""
        # Digests are compared, so that timing does not reveal a key's length either.
        key_digest = sha256(key.strip()).digest()
        callers = [
            caller
            for digest, caller in self._credentials
            if hmac.compare_digest(key_digest, digest)
        ]
        if not callers:
            raise UnauthorizedError("Missing or wrong key. Send it as 'Authorization: Bearer KEY'.")
        if (role := callers[0].role) not in (required_role, "admin"):
            raise ForbiddenError(f"{_ROLE_DESCRIPTIONS[role]} Use the {required_role} key.")
        return key_digest, callers[0]


def _sign_session_token(key_digest: bytes, payload: str) -> str:
    return f"{payload}.{hmac.new(key_digest, payload.encode(), sha256).hexdigest()}"


def _is_cross_origin(headers: dict[bytes, bytes]) -> bool:
    origin, fetch_site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
    if fetch_site == b"same-origin":
        # Skip the Host comparison, because a reverse proxy may have rewritten that header.
        return False
    is_same_host = origin is None or origin.partition(b"://")[2] == headers.get(b"host")
    return not is_same_host or fetch_site not in (None, b"none")


def _require_local_same_origin(headers: dict[bytes, bytes]) -> None:
    # The Host check prevents DNS rebinding: such a page still sends its own host name.
    if not _is_loopback_host_header(headers.get(b"host", b"localhost")) or _is_cross_origin(
        headers
    ):
        raise ForbiddenError(
            "Without keys, this server accepts only same-origin requests to localhost. "
            "Set SHOTCALLER_AUTH__ADMIN_KEY and SHOTCALLER_AUTH__APP_KEY to allow more, or add "
            "a page's origin to server.cors_origins."
        )


@lru_cache(16)
def _is_loopback_host_header(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit("//" + host.decode("latin-1")).hostname or "")
    except ValueError:
        return False
