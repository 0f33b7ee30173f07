"""Add a run's results by class and by field."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("run", sa.Column("breakdown", sa.JSON(none_as_null=True), nullable=True))
