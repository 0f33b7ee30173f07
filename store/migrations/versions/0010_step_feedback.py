"""Record whether a completion's score and comment were sent for it, or for its episode."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    for name in ("has_direct_score", "has_direct_comment"):
        op.add_column(
            "completion", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        )
