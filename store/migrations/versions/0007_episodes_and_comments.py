"""Add episodes, and feedback's comments."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

USER_TEXT = sa.String().with_variant(sa.LargeBinary(), "postgresql")


def upgrade() -> None:
    for table_name in ("completion", "example"):
        for column_name in ("episode_id", "comment"):
            op.add_column(table_name, sa.Column(column_name, USER_TEXT, nullable=True))
    has_episode = sa.text("episode_id IS NOT NULL")
    op.create_index(
        "ix_completion_task_id_episode_id",
        "completion",
        ["task_id", "episode_id"],
        sqlite_where=has_episode,
        postgresql_where=has_episode,
    )
