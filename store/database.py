"""Connections, transactions and migrations, on SQLite or PostgreSQL."""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from zlib import crc32

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import (
    ArgumentError,
    DBAPIError,
    InterfaceError,
    InternalError,
    OperationalError,
)
from sqlalchemy.orm import class_mapper
from sqlmodel import Session, SQLModel
from tenacity import retry, retry_if_exception_message, stop_after_delay, wait_random

from core.errors import SetupError
from core.protocol.json_codec import encode_json

MIGRATIONS = Path(__file__).parent / "migrations"
DATABASE_ERRORS = (OperationalError, InterfaceError, InternalError)
"""The exceptions raised while the database is unreachable, read-only or out of disk space."""
POSTGRESQL_CONNECT_ARGS = {"prepare_threshold": None}
"""A pooler in transaction mode, such as PgBouncer, does not keep prepared statements."""
_MAX_ROWS_PER_INSERT, _MAX_BYTES_PER_INSERT = 64, 1 << 19
_DEFAULT_CACHE_KIB, _BULK_CACHE_KIB = 2000, 64_000
_MAX_CHECKPOINT_ATTEMPTS, _CHECKPOINT_TIMEOUT_SECONDS = 20, 0.25
# A vacuum rewrites the file, and blocks writers meanwhile.
_MAX_VACUUM_BYTES = 128 * 1024 * 1024
_SQLITE_PRAGMAS = (
    # A long prompt takes a quarter as many pages as with the default page size of 4096.
    "page_size=16384",
    "journal_mode=WAL",
    "foreign_keys=ON",
    "secure_delete=ON",
)
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "client_encoding": "utf8",
}
# The statement that takes the exclusive write lock. The advisory lock's key is arbitrary.
_WRITE_LOCK_STATEMENTS = {
    "sqlite": "BEGIN IMMEDIATE",
    # The timeout releases the lock if the client's host fails without closing its connection.
    "postgresql": "SELECT set_config('idle_in_transaction_session_timeout', '60s', true), "
    "pg_advisory_xact_lock(7368116)",
}
_TASK_LOCK_QUERY = text(
    "SELECT pg_advisory_xact_lock(7368116, key) FROM unnest(CAST(:keys AS integer[])) AS key"
)


class Database:
    """The connection pools of one database, and the transactions that they provide."""

    def __init__(self, url: str) -> None:
        self.url = _parse_url(url)
        self.is_sqlite = self.url.drivername == "sqlite"
        self.session_info: dict[str, object] = {}
        """The initial `Session.info` of each `write` transaction."""
        self._engine = self._create_engine("FULL")
        self._write_engine = self._engine.execution_options(
            begin=_WRITE_LOCK_STATEMENTS[self._engine.name]
        )
        self._shared_write_engine = self._engine.execution_options(
            begin=_WRITE_LOCK_STATEMENTS[self._engine.name].replace("_lock(", "_lock_shared(")
        )
        # The completion log does not wait for fsync. The next `write` commit makes it durable.
        self._append_engine = self._create_engine("NORMAL") if self.is_sqlite else self._engine

    def _create_engine(self, synchronous: str) -> Engine:
        engine = create_engine(
            self.url,
            # Statement parameters contain user text, which must not appear in exceptions.
            hide_parameters=True,
            max_overflow=-1,
            pool_pre_ping=not self.is_sqlite,
            connect_args={"timeout": 30} if self.is_sqlite else POSTGRESQL_CONNECT_ARGS,
            json_serializer=lambda value: encode_json(value).decode(),
        )
        if self.is_sqlite:
            event.listen(engine, "connect", partial(_configure_sqlite_connection, synchronous))
            engine.update_execution_options(begin="BEGIN")
        event.listen(engine, "begin", _begin_transaction)
        return engine

    @property
    def name(self) -> str:
        """The URL without its password, which can be in the user info or in the query."""
        return str(self.url.set(query={}, drivername=self._engine.name))

    def read(self) -> Session:
        """Return a session for queries. It takes no write lock."""
        return Session(self._engine)

    def snapshot(self) -> Session:
        """Return a session whose queries all read the same snapshot."""
        options = {} if self.is_sqlite else {"isolation_level": "REPEATABLE READ"}
        return Session(self._engine.execution_options(**options))

    @contextmanager
    def write(self, task_ids: Iterable[str] | None = None) -> Iterator[Session]:
        """Open a transaction that holds the write lock from its first read and commits durably.

        With `task_ids`, PostgreSQL locks only those tasks, and any that `lock_tasks` adds.
        """
        engine = self._write_engine if task_ids is None else self._shared_write_engine
        session = Session(engine, expire_on_commit=False, info=dict(self.session_info))
        with session, session.begin():
            self.lock_tasks(session, task_ids or ())
            yield session

    def lock_tasks(self, session: Session, task_ids: Iterable[str]) -> None:
        """Lock the tasks until the transaction ends. Call it once, or else it can deadlock."""
        keys = sorted({crc32(task_id.encode()) >> 1 for task_id in task_ids})
        if keys and not self.is_sqlite:
            session.connection().execute(_TASK_LOCK_QUERY, {"keys": keys})

    @contextmanager
    def write_bulk(self, task_ids: Iterable[str] | None = None) -> Iterator[Session]:
        """Open a `write` transaction with a larger SQLite page cache.

        With the default cache, the cost per inserted row grows once the indexes no longer fit.
        """
        with self.write(task_ids) as session:
            execute_pragma = (
                session.connection().exec_driver_sql if self.is_sqlite else lambda _: None
            )
            execute_pragma(f"PRAGMA cache_size=-{_BULK_CACHE_KIB}")
            try:
                yield session
            finally:
                if session.is_active:
                    execute_pragma(f"PRAGMA cache_size=-{_DEFAULT_CACHE_KIB}")

    def append(self) -> AbstractContextManager[Connection]:
        """Open a transaction for the completion log. It takes no lock before its first write."""
        return self._append_engine.begin()

    def purge_deleted_rows(self) -> bool:
        """Remove copies of deleted rows from SQLite's file, and truncate its write-ahead log.

        Return False if a long-running reader blocked every attempt.
        """
        if not self.is_sqlite:
            return True
        path = Path(str(self.url.database))
        # `secure_delete` misses the old copy of a row that a page split has moved.
        if path.stat().st_size <= _MAX_VACUUM_BYTES:
            with self._engine.connect().execution_options(begin="") as connection:
                connection.exec_driver_sql("VACUUM")
        # Each attempt has a short timeout, because a checkpoint blocks writers.
        with closing(sqlite3.connect(path, timeout=_CHECKPOINT_TIMEOUT_SECONDS)) as connection:
            for _ in range(_MAX_CHECKPOINT_ATTEMPTS):
                if not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    return True
                time.sleep(_CHECKPOINT_TIMEOUT_SECONDS)
        return False

    def migrate(self) -> None:
        """Upgrade the schema to the latest revision."""
        if self.is_schema_current():
            return
        from alembic import command, config, util

        alembic_config = config.Config()
        alembic_config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with self._translate_open_errors(), self._write_engine.connect() as connection:
            if self.is_sqlite:
                # Alembic alters a table by dropping it, which would cascade to referencing rows.
                connection.connection.cursor().execute("PRAGMA foreign_keys=OFF")
                connection.detach()
            with connection.begin():
                alembic_config.attributes["connection"] = connection
                try:
                    command.upgrade(alembic_config, "head")
                except util.CommandError:
                    # Raise SetupError if a newer replica has migrated since the first check.
                    self.is_schema_current()
                    raise

    def is_schema_current(self) -> bool:
        """Return whether the schema is at the latest revision. Raise if its revision is unknown.

        Revisions are read from the prefixes of the migration file names, because importing
        Alembic would take a fifth of the startup time.
        """
        known_revisions = sorted(
            file.name.partition("_")[0] for file in MIGRATIONS.glob("versions/*.py")
        )
        with self._translate_open_errors(), self._engine.connect() as connection:
            if not inspect(connection).has_table("alembic_version"):
                return False
            revision = connection.exec_driver_sql(
                "SELECT version_num FROM alembic_version"
            ).scalar()
        if revision and revision not in known_revisions:
            raise SetupError(f"{self.name} is from a newer Shotcaller or another program.")
        return revision == known_revisions[-1]

    @contextmanager
    def _translate_open_errors(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise SetupError(
                f"Cannot open {self.name}: {describe_database_error(error)}."
            ) from None

    def close(self) -> None:
        self._append_engine.dispose()
        self._engine.dispose()


def bulk_insert(
    connection: Connection,
    model: type[SQLModel],
    attribute_names: Sequence[str],
    rows: Sequence[Sequence[object]],
    total_bytes: int,
) -> None:
    """Insert `rows`, whose combined size is `total_bytes`, skipping rows that already exist.

    SQLAlchemy's insert is several times slower and releases the GIL for every row.
    """
    columns = [class_mapper(model).columns[name] for name in attribute_names]
    dialect = connection.dialect
    column_names = [dialect.identifier_preparer.quote(column.name) for column in columns]
    column_types = [column.type.dialect_impl(dialect) for column in columns]
    values, column_count = list(chain.from_iterable(rows)), len(column_names)
    for index, column_type in enumerate(column_types):
        column = values[index::column_count]
        convert = column_type.bind_processor(dialect)
        if convert and column.count(None) < len(column):
            values[index::column_count] = map(convert, column)
    placeholders = f"({','.join(['?' if dialect.name == 'sqlite' else '%s'] * column_count)})"
    prefix = f"INSERT INTO {model.__tablename__!s} ({','.join(column_names)}) VALUES "
    # A cached statement retains its last parameters, so each statement is limited in bytes.
    rows_within_limit = _MAX_BYTES_PER_INSERT * len(rows) // (total_bytes or 1)
    values_per_insert = max(min(_MAX_ROWS_PER_INSERT, rows_within_limit), 1) * column_count
    for start in range(0, len(values), values_per_insert):
        parameters = tuple(values[start : start + values_per_insert])
        statement = prefix + ",".join([placeholders] * (len(parameters) // column_count))
        connection.exec_driver_sql(f"{statement} ON CONFLICT DO NOTHING", parameters)


def describe_database_error(error: Exception) -> str:
    """Return the first line of the driver's message for logging. Later lines can quote a row."""
    cause = error.orig if isinstance(error, DBAPIError) else None
    return str(cause or type(error).__name__).partition("\n")[0]


def _parse_url(url: str) -> URL:
    """Validate `url` and return it with the PostgreSQL driver and connection defaults set."""
    usage = "database must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME."
    try:
        parsed_url = make_url(url)
    except (ArgumentError, ValueError):
        raise SetupError(usage) from None
    if parsed_url.drivername != "sqlite" and "@" in f"{parsed_url.host} {parsed_url.database}":
        raise SetupError(f"{usage} Write an @ in the password as %40.")
    if parsed_url.get_backend_name() in ("postgresql", "postgres") and parsed_url.database:
        query = {**_POSTGRESQL_DEFAULTS, **parsed_url.query}
        return parsed_url.set(drivername="postgresql+psycopg", query=query)
    if parsed_url.drivername != "sqlite" or parsed_url.database in (None, "", ":memory:"):
        raise SetupError(usage)
    return parsed_url


# Setting journal_mode ignores the busy timeout while another process is also setting it.
@retry(
    retry=retry_if_exception_message(match="database is locked"),
    wait=wait_random(0, 0.1),
    stop=stop_after_delay(5),
    reraise=True,
)
def _configure_sqlite_connection(
    synchronous: str, connection: sqlite3.Connection, _record: object
) -> None:
    connection.isolation_level = None  # _begin_transaction issues BEGIN, not the driver.
    for pragma in (*_SQLITE_PRAGMAS, f"synchronous={synchronous}"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_transaction(connection: Connection) -> None:
    if statement := connection.get_execution_options().get("begin"):
        connection.exec_driver_sql(statement)
