"""A temporary PostgreSQL server for tests."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.ports import allocate_port

PASSWORD = "canary77"
# Debian keeps the server's programs off the PATH.
_SEARCH_DIRECTORIES = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
PG_CTL = shutil.which("pg_ctl", path=os.pathsep.join(_SEARCH_DIRECTORIES))


class Postgres:
    def __enter__(self):
        self.directory, self._database_numbers = Path(tempfile.mkdtemp()), itertools.count()
        self._port = allocate_port()
        # PostgreSQL refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        (self.directory / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.directory, self.user)
        self._run_pg_ctl(
            "init", "-o", "-U own -A scram-sha-256 --pwfile=password -E UTF8 --no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self.directory} -N 200"
        self._run_pg_ctl("start", "-l", "log", "-o", options)

    def stop(self):
        self._run_pg_ctl("stop", "-m", "immediate")

    def create_database(self):
        name = f"test{next(self._database_numbers)}"
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._build_url(name)

    def _build_url(self, name):
        return f"postgresql://own:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def _run_pg_ctl(self, *arguments):
        command = [PG_CTL, "-D", "data", "--wait", *arguments]
        subprocess.run(command, cwd=self.directory, user=self.user, check=True, capture_output=True)
