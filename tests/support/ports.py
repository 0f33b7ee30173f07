"""Allocates TCP ports that no concurrent test can take before their server binds them."""

import itertools
import os
import random
import socket
from contextlib import suppress

# These are below the ephemeral ports, which the kernel can give to any socket at any time.
_FIRST_PORT = 10_000
_RANGE_SIZE = 2500
_RANGE_COUNT = 8
_worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_range_start = _FIRST_PORT + _worker_index % _RANGE_COUNT * _RANGE_SIZE
# A random start separates processes that are not workers of the same pytest.
_offsets = itertools.count(random.SystemRandom().randrange(_RANGE_SIZE))


def allocate_port():
    """Return the next free port in this xdist worker's range."""
    for offset in itertools.islice(_offsets, _RANGE_SIZE):
        port = _range_start + offset % _RANGE_SIZE
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"The {_RANGE_SIZE} ports from {_range_start} are all in use.")
