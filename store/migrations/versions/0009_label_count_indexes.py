"""Index the teacher's labels and the requested ones, which a task's status counts."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    has_teacher = sa.text("teacher IS NOT NULL")
    op.create_index(
        "ix_example_task_id_teacher",
        "example",
        ["task_id", "teacher"],
        sqlite_where=has_teacher,
        postgresql_where=has_teacher,
    )
    op.create_index(
        "ix_example_task_id_labelled_at",
        "example",
        ["task_id", "labelled_at"],
        sqlite_where=sa.text("was_requested = 1"),
        postgresql_where=sa.text("was_requested"),
    )
