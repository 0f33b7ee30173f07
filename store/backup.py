"""Copies Shotcaller's tables into an empty SQLite or PostgreSQL database."""

from contextlib import closing
from pathlib import Path

from sqlalchemy import Integer, func, insert, select
from sqlmodel import SQLModel

from core.errors import SetupError
from store.database import DATABASE_ERRORS, Database, describe_database_error
from store.server_tables import LatencySample, WorkerHeartbeat

_COPY_BATCH_SIZE = 500
# These tables describe the processes that are connected to the source database.
_EXCLUDED_TABLE_NAMES = (LatencySample.__tablename__, WorkerHeartbeat.__tablename__)


def copy_database(source_url: str, target_url: str) -> dict[str, int]:
    """Copy a consistent snapshot in one transaction and return the row count of each table.

    DBOS's tables are not copied. A worker enqueues the target's unfinished runs when it starts.
    """
    with closing(Database(source_url)) as source, closing(Database(target_url)) as target:
        if source.is_sqlite and not Path(str(source.url.database)).exists():
            raise SetupError(f"There is no database at {source.name}.")
        if not source.is_schema_current():
            raise SetupError(
                f"{source.name} is empty, or from an earlier Shotcaller. Copy it with that release."
            )
        target.migrate()
        try:
            return _copy_tables(source, target)
        except DATABASE_ERRORS as error:
            raise SetupError(f"Nothing was copied: {describe_database_error(error)}.") from None


def _copy_tables(source: Database, target: Database) -> dict[str, int]:
    tables = [
        table
        for table in SQLModel.metadata.sorted_tables
        if table.name not in _EXCLUDED_TABLE_NAMES
    ]
    row_counts = dict.fromkeys((table.name for table in tables), 0)
    with source.snapshot() as source_session, target.write() as target_session:
        source_connection = source_session.connection()
        target_connection = target_session.connection()
        if any(target_connection.execute(select(table).limit(1)).first() for table in tables):
            raise SetupError(f"{target.name} is not empty. Copy into a new database.")
        for table in tables:
            query = select(table).execution_options(yield_per=_COPY_BATCH_SIZE)
            for rows in source_connection.execute(query).mappings().partitions():
                target_connection.execute(insert(table), list(map(dict, rows)))
                row_counts[table.name] += len(rows)
            if not target.is_sqlite and "id" in table.c and isinstance(table.c.id.type, Integer):
                sequence = func.pg_get_serial_sequence(table.name, "id")
                target_connection.execute(select(func.setval(sequence, func.max(table.c.id))))
    return row_counts
