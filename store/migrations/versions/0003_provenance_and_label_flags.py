"""Add provenance, declared classes, label flags, and the tables that outlive a deletion."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_FLAGS = {
    "completion": ["uses_stored_history"],
    "example": ["uses_stored_history", "is_marked_private", "was_requested"],
}


def upgrade() -> None:
    op.add_column("task", sa.Column("classes", sa.JSON(), nullable=True))
    op.add_column("example", sa.Column("conversation_key", sa.String(), nullable=True))
    for table_name, column_names in _FLAGS.items():
        for name in column_names:
            op.add_column(
                table_name, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
            )
    op.add_column("version", sa.Column("provenance", sa.JSON(), nullable=True))
    op.add_column("run", sa.Column("pending_erasure", sa.JSON(), nullable=True))
    op.add_column("run", sa.Column("reference_digest", sa.String(), nullable=True))
    # Earlier runs did not record their reference request, so it may have been any request.
    op.execute("UPDATE run SET reference_digest = '*'")
    op.create_table(
        "revoked_session",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("expires_at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_revoked_session")),
    )
    op.create_table(
        "archived_usage",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("task_id", sa.String(), nullable=False),
        sa.Column("finished_at", sa.Float(), nullable=False),
        sa.Column("usage", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_archived_usage")),
    )
    op.create_table(
        "tombstone",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("task_id", sa.String(), nullable=False),
        sa.Column("user_key", sa.String(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tombstone")),
    )
