"""Add a version for each model, evaluations, imported versions and teachers."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

USER_TEXT = sa.String().with_variant(sa.LargeBinary(), "postgresql")


def upgrade() -> None:
    for table_name, column_name, column_type in (
        ("task", "teacher", USER_TEXT),
        ("example", "teacher", USER_TEXT),
        ("version", "origin", sa.JSON(none_as_null=True)),
        ("run", "model", USER_TEXT),
        ("run", "candidate_version", sa.Integer()),
        ("run", "evaluation", sa.JSON(none_as_null=True)),
        ("run", "teacher_report", sa.JSON(none_as_null=True)),
    ):
        op.add_column(table_name, sa.Column(column_name, column_type, nullable=True))
    op.add_column(
        "version",
        sa.Column("is_active_for_model", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    is_unfinished = sa.text("status IN ('queued', 'running') AND kind != 'evaluation'")
    op.drop_index("one_unfinished_run_per_task", "run")
    op.create_index(
        "one_unfinished_run_per_task",
        "run",
        ["task_id"],
        unique=True,
        sqlite_where=is_unfinished,
        postgresql_where=is_unfinished,
    )
    op.create_table(
        "evaluation_file",
        sa.Column("run_id", sa.String(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", name="pk_evaluation_file"),
        sa.ForeignKeyConstraint(
            ["run_id"], ["run.id"], name="fk_evaluation_file_run_id", ondelete="CASCADE"
        ),
    )
