"""The producer side of the DBOS queue that workers take runs from.

A run's workflow holds only its ID. The run's row is the source of truth, so the workflow of a
cancelled or finished run is a no-op. `dbos` is imported on first use to keep it out of the
server's startup time.
"""

import logging
import sqlite3
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from sqlalchemy import URL, text
from sqlalchemy.exc import DBAPIError, ProgrammingError
from sqlmodel import Session

from core.errors import SetupError
from store.database import Database, describe_database_error
from store.run_state import RunTrigger
from store.tables import Run

if TYPE_CHECKING:
    from dbos import DBOSClient, EnqueueOptions

# These values are stored in DBOS's tables.
APPLICATION_NAME = "shotcaller"
RUN_QUEUE_NAME = "runs"
REQUESTED_RUN_QUEUE_NAME = "requested-runs"
RUN_WORKFLOW_NAME = "run"
# DBOS executes only workflows of its own application version. The version is a constant because
# a workflow holds only an ID or a webhook's body, which any release can execute.
APPLICATION_VERSION = "1"
# DBOS dequeues the lower value first, so a recovered run does not wait behind newer runs.
_INTERRUPTED_RUN_PRIORITY, _QUEUED_RUN_PRIORITY = 1, 2

_PRIVILEGES_QUERY = text("""
    SELECT quote_ident(current_user) AS role_name,
           quote_ident(current_database()) AS database_name,
           n.oid IS NOT NULL AS has_schema,
           c.oid IS NOT NULL AS has_tables,
           has_database_privilege(current_database(), 'CREATE') AS can_create_schema,
           has_schema_privilege(n.oid, 'USAGE') AS can_use_schema,
           has_schema_privilege(n.oid, 'CREATE') AS can_create_tables,
           has_table_privilege(c.oid, 'UPDATE') AS can_update_tables
    FROM (VALUES ('dbos')) AS required (name)
    LEFT JOIN pg_namespace n ON n.nspname = required.name
    LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = 'workflow_status'
""")

logger = logging.getLogger(__name__)


def enqueue_run(session: Session, run: Run) -> None:
    """Enqueue a workflow for `run` that commits or rolls back with the transaction of `session`.

    Do nothing if the run already has an unfinished workflow, or if DBOS's tables are unusable:
    no worker has created or migrated them yet, or this role has no privileges on them. In the
    second case `RunRecovery` enqueues the run.
    """
    import dbos

    queue_name = REQUESTED_RUN_QUEUE_NAME if run.trigger is RunTrigger.REQUEST else RUN_QUEUE_NAME
    try:
        enqueue_workflow(
            session,
            queue_name,
            RUN_WORKFLOW_NAME,
            run.id,
            # DBOS releases a deduplication ID when its workflow ends, so a run can be queued again.
            deduplication_id=run.id,
            priority=_INTERRUPTED_RUN_PRIORITY if run.attempts else _QUEUED_RUN_PRIORITY,
        )
    except dbos.error.DBOSQueueDeduplicatedError:
        logger.debug("Run %s already has an unfinished workflow.", run.id)
    except DBAPIError as error:
        if not is_schema_error(error):
            raise
        logger.info("A worker will enqueue run %s: %s", run.id, describe_database_error(error))


def enqueue_workflow(
    session: Session, queue_name: str, workflow_name: str, argument: object, **options: Any
) -> None:
    """Enqueue a workflow in the transaction of `session`, with DBOS's `EnqueueOptions`."""
    options |= {
        "queue_name": queue_name,
        "workflow_name": workflow_name,
        "app_version": APPLICATION_VERSION,
    }
    connection = session.connection()
    client = _get_client(connection.engine.url)
    # Without a savepoint, a failed insert would abort the caller's PostgreSQL transaction.
    with connection.begin_nested():
        client.enqueue_in_transaction(connection, cast("EnqueueOptions", options), argument)


def create_queue_tables(database: Database) -> None:
    """Create or migrate DBOS's tables, as a worker does when it starts. Log a failure."""
    from dbos import DBOS

    try:
        DBOS.migrate(database.url.render_as_string(hide_password=False))
    except Exception as error:
        logger.warning("A worker must create the queue: %s", describe_database_error(error))


def check_queue_privileges(database: Database) -> None:
    """Raise a `SetupError` that names the missing GRANT if the role cannot run a worker."""
    if database.is_sqlite:
        return
    with database.read() as session:
        row = session.connection().execute(_PRIVILEGES_QUERY).one()
    if not row.has_schema:
        required = {f"CREATE ON DATABASE {row.database_name}": row.can_create_schema}
    elif not row.has_tables:
        required = {"USAGE, CREATE ON SCHEMA dbos": row.can_use_schema and row.can_create_tables}
    else:
        required = {
            "USAGE ON SCHEMA dbos": row.can_use_schema,
            "ALL ON ALL TABLES IN SCHEMA dbos": row.can_update_tables,
        }
    statements = [
        f"GRANT {privilege} TO {row.role_name};"
        for privilege, is_granted in required.items()
        if not is_granted
    ]
    if statements:
        raise SetupError(
            f"Role {row.role_name} cannot create or use the schema dbos, which holds the worker's "
            f"queue. As a database administrator, run: {' '.join(statements)}"
        )


@cache
def _get_client(url: URL) -> "DBOSClient":
    """Return a client that never connects: it only writes through the caller's connection."""
    from dbos import DBOSClient

    return DBOSClient(
        system_database_url=url.render_as_string(), application_name=APPLICATION_NAME, lazy=True
    )


def is_schema_error(error: DBAPIError) -> bool:
    """Return whether `error` reports a missing table, column or privilege, and not an outage."""
    if isinstance(error.orig, sqlite3.Error):
        return error.orig.sqlite_errorcode == sqlite3.SQLITE_ERROR
    return isinstance(error, ProgrammingError)
