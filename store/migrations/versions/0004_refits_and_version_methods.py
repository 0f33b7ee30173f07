"""Add the state of a version's refits, and the method that made it."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("version", sa.Column("method", sa.String(), nullable=True))
    op.add_column("version", sa.Column("fitted_label_changes", sa.Integer(), nullable=True))
    op.add_column(
        "version", sa.Column("needs_refit", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    # A rollback's `version` is its target, which an earlier run or an operator made.
    op.execute(
        "UPDATE version SET method = (SELECT min(run.method) FROM run"
        " WHERE run.task_id = version.task_id AND run.version = version.number"
        " AND run.challenges IS NULL)"
    )
