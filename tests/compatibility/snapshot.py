"""Load the released database, and the responses that were recorded with it."""

import base64
import json
import lzma
import re
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa
from alembic import command, config

DATA_DIRECTORY = Path(__file__).parent / "data"
DATABASE_SNAPSHOT_FILE = DATA_DIRECTORY / "database.json.xz"
INTERFACE_SNAPSHOT_FILE = DATA_DIRECTORY / "interface.json"
MIGRATIONS_DIRECTORY = Path(__file__).parents[2] / "store" / "migrations"
RELEASED_REVISION = "0001"
BACKEND_ERROR_MARKER = "marker-7f3a9c"
# Longer than a worker's lease, and much shorter than any retention period or retry delay.
SNAPSHOT_AGE_SECONDS = 300

_TIME_ORDERED_ID = re.compile(r"(chatcmpl-|resp_|run-|version-)([0-9a-f]{14})(?=[0-9a-f]{18})")
_TIMESTAMP = re.compile(r"\b(\d{10})(?=\.\d|\d{3}\b)")
# DBOS stores a workflow's arguments, here a run id, as a pickle in base64.
_PICKLE = re.compile(r'(?<=")gASV[A-Za-z0-9+/=]+')


def load_snapshot():
    """Return the snapshot as if it had been recorded SNAPSHOT_AGE_SECONDS ago.

    Retention, proposals, trials and the daily budget all depend on a row's age, so every timestamp
    and time-ordered id moves by the same offset, in the rows and in the expected responses.
    """
    text = lzma.decompress(DATABASE_SNAPSHOT_FILE.read_bytes()).decode()
    start, end = json.loads(text)["recording_interval"]
    offset_seconds = int(time.time()) - SNAPSHOT_AGE_SECONDS - end

    def shift_timestamp(match):
        seconds = int(match[1])
        return str(seconds + offset_seconds) if start <= seconds <= end else match[1]

    def shift_id(match):
        return f"{match[1]}{int(match[2], 16) + offset_seconds * 10**6:014x}"

    def shift_pickled_ids(match):
        pickled = _TIME_ORDERED_ID.sub(shift_id, base64.b64decode(match[0]).decode("latin-1"))
        return base64.b64encode(pickled.encode("latin-1")).decode()

    text = _TIME_ORDERED_ID.sub(shift_id, _TIMESTAMP.sub(shift_timestamp, text))
    return json.loads(_PICKLE.sub(shift_pickled_ids, text))


def restore_database(snapshot, database_url):
    """Fill the empty database at `database_url` as the release would have."""
    if database_url.startswith("sqlite"):
        _restore_sqlite(snapshot, database_url.removeprefix("sqlite:///"))
    else:
        _restore_postgresql(snapshot, database_url)


def _restore_sqlite(snapshot, path):
    with closing(sqlite3.connect(path)) as connection, connection:
        for statement in snapshot["schema"]:
            connection.execute(statement)
        for name, table in snapshot["tables"].items():
            types = connection.execute("SELECT type FROM pragma_table_info(?)", [name]).fetchall()
            is_binary = [column_type == "BLOB" for (column_type,) in types]
            # Earlier inserts have added a row to sqlite_sequence.
            connection.execute(f'DELETE FROM "{name}"')
            connection.executemany(
                f'INSERT INTO "{name}" VALUES ({",".join("?" * len(types))})',
                (_encode_binary_values(row, is_binary) for row in table["rows"]),
            )


def _restore_postgresql(snapshot, database_url):
    """Restore all but DBOS's tables, whose PostgreSQL schema differs from their SQLite one."""
    with _open_connection(database_url) as connection:
        alembic_config = config.Config(attributes={"connection": connection})
        alembic_config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY))
        command.upgrade(alembic_config, RELEASED_REVISION)
        metadata = sa.MetaData()
        metadata.reflect(connection, only=lambda name, _: name != "alembic_version")
        cursor = connection.connection.cursor()
        for table in metadata.sorted_tables:
            columns, rows = (snapshot["tables"][table.name][key] for key in ("columns", "rows"))
            # This includes the columns of user text, which are VARCHAR in SQLite.
            is_binary = [isinstance(table.c[name].type, sa.LargeBinary) for name in columns]
            column_list = ", ".join(f'"{name}"' for name in columns)
            with cursor.copy(f'COPY "{table.name}" ({column_list}) FROM STDIN') as copy:
                for row in rows:
                    copy.write_row(_encode_binary_values(row, is_binary))
            if (serial := table.autoincrement_column) is not None:
                sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
                connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))


def _encode_binary_values(row, is_binary):
    return [
        value.encode() if is_binary_column and value is not None else value
        for value, is_binary_column in zip(row, is_binary, strict=True)
    ]


@contextmanager
def _open_connection(database_url):
    url = database_url.replace("postgresql://", "postgresql+psycopg://")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        yield connection


def count_rows(database_url, table_names):
    with _open_connection(database_url) as connection:
        return {
            name: connection.scalar(sa.select(sa.func.count()).select_from(sa.table(name)))
            for name in table_names
        }


def send_recorded_request(client, request):
    """Send a request without logging it. Return the response's version and reason headers."""
    headers = {"content-type": "application/json", "x-shotcaller-log": "false"}
    if request["pinned_version"]:
        headers["x-shotcaller-version"] = request["pinned_version"]
    path = f"/tasks/{request['task']}/v1/{request['route']}"
    response = client.post(path, content=request["body"], headers=headers).raise_for_status()
    return {name: response.headers.get(f"x-shotcaller-{name}") for name in ("version", "reason")}
