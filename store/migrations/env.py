"""The Alembic environment. It runs on the connection that `Database.migrate` provides."""

from alembic import context
from sqlmodel import SQLModel

import store.server_tables  # noqa: F401 - registers all tables in SQLModel.metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=SQLModel.metadata,
    render_as_batch=True,
)
context.run_migrations()
