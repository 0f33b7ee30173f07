"""Opens connections to one server, and keeps the idle ones for reuse."""

import asyncio
import socket
import ssl
import time
from urllib.parse import urlsplit

import aiohappyeyeballs

from core.http.connection import Connection

# vLLM and llama.cpp close a connection after 5 idle seconds. Expiring it earlier avoids reusing a
# connection at the moment that the server closes it.
_IDLE_CONNECTION_SECONDS = 4
_CONNECT_TIMEOUT_SECONDS = 5
# The delay before a host's next address is tried in parallel, as RFC 8305 recommends.
_NEXT_ADDRESS_DELAY_SECONDS = 0.25


class ConnectionPool:
    def __init__(self, url: str, proxy_url: str | None = None) -> None:
        """With `proxy_url`, each connection is a tunnel through that HTTP or SOCKS proxy."""
        url_parts = urlsplit(url)
        self._ssl_context = ssl.create_default_context() if url_parts.scheme == "https" else None
        self._host = str(url_parts.hostname)
        self._port = url_parts.port or (443 if self._ssl_context else 80)
        self._proxy_url = proxy_url
        self.in_use: set[Connection] = set()
        self._idle_since: dict[Connection, float] = {}
        """The monotonic time at which each connection became idle, most recent last."""

    async def acquire(self) -> Connection:
        """Return the most recently used idle connection that has not expired, or a new one."""
        while self._idle_since:
            connection, idle_since = self._idle_since.popitem()
            is_fresh = time.monotonic() - idle_since < _IDLE_CONNECTION_SECONDS
            if is_fresh and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self._idle_since, self.in_use),
                sock=await self._open_socket(),
                ssl=self._ssl_context,
                server_hostname=self._host if self._ssl_context else None,
            )
        return connection

    async def _open_socket(self) -> socket.socket:
        if self._proxy_url:
            return await _open_tunnel(self._proxy_url, self._host, self._port)
        addresses = await asyncio.get_running_loop().getaddrinfo(
            self._host, self._port, type=socket.SOCK_STREAM
        )
        return await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=_NEXT_ADDRESS_DELAY_SECONDS
        )

    def close(self) -> None:
        while self._idle_since:
            connection, _ = self._idle_since.popitem()
            connection.transport.abort()


async def _open_tunnel(proxy_url: str, host: str, port: int) -> socket.socket:
    from python_socks import ProxyError
    from python_socks.async_.asyncio import Proxy

    try:
        proxy = Proxy.from_url(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        return await proxy.connect(host, port)
    except (ProxyError, ValueError):
        # The error's own message may quote the proxy's credentials.
        raise ProxyTunnelError from None


class ProxyTunnelError(ConnectionError):
    """The proxy's URL is invalid, or the proxy refused the tunnel."""
