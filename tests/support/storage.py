"""Reads everything that a server has stored."""

from contextlib import closing

from sqlalchemy import MetaData, select

from store.database import Database


def dump_tables(server):
    """Return the rows of all tables, DBOS's too, as text."""
    with closing(Database(server.database_url)) as database, database.read() as session:
        metadata = MetaData()
        for schema in (None,) if database.is_sqlite else (None, "dbos"):
            metadata.reflect(session.connection(), schema)
        tables = [session.execute(select(table)).all() for table in metadata.tables.values()]
    return str([[tuple(row) for row in table] for table in tables])


def dump_storage(server):
    """Return the rows of all tables, and the bytes of the server's files, as text."""
    files = [path.read_bytes() for path in server.log_path.parent.iterdir()]
    return dump_tables(server) + str(files)
