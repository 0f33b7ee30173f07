"""Add the task setting `rubric`."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

USER_TEXT = sa.String().with_variant(sa.LargeBinary(), "postgresql")


def upgrade() -> None:
    op.add_column("task", sa.Column("rubric", USER_TEXT, nullable=True))
