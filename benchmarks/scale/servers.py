"""Starts a relay on a new, populated database."""

import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from store.database import Database
from tests.support.server import Server


@contextmanager
def run_populated_server(backend, postgres, populate_database, size):
    """Call `populate_database(database, size)` first. If `postgres` is None, use SQLite."""
    with tempfile.TemporaryDirectory() as directory:
        database_url = postgres and postgres.create_database()
        server = Server(
            Path(directory), "--backend", backend.url, "--no-worker", database_url=database_url
        )
        with closing(Database(server.database_url)) as database:
            database.migrate()
            populate_database(database, size)
        with server:
            yield server
