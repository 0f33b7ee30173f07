"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

USER_TEXT = sa.String().with_variant(sa.LargeBinary(), "postgresql")


def upgrade() -> None:
    op.create_table(
        "auditentry",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("task", sa.String(), nullable=True),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.Column("by", sa.String(), nullable=False),
        sa.Column("reason", USER_TEXT, nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_auditentry")),
    )
    op.create_index(op.f("ix_auditentry_action"), "auditentry", ["action"])
    op.create_index(op.f("ix_auditentry_task_id"), "auditentry", ["task", "id"])
    op.create_table(
        "pulse",
        sa.Column("relay_id", sa.String(), nullable=False),
        sa.Column("updated_at", sa.Float(), nullable=False),
        sa.Column("requests", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("relay_id", name=op.f("pk_pulse")),
    )
    op.create_table(
        "task",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("model", USER_TEXT, nullable=True),
        sa.Column("instruction", USER_TEXT, nullable=True),
        sa.Column("scorer", sa.String(), nullable=True),
        sa.Column("method", sa.String(), nullable=False),
        sa.Column("share_examples", sa.Boolean(), nullable=False),
        sa.Column("budget_tokens", sa.BigInteger(), nullable=True),
        sa.Column("max_block_tokens", sa.Integer(), nullable=False),
        sa.Column("promotion", sa.String(), nullable=False),
        sa.Column("pinned", sa.Boolean(), nullable=False),
        sa.Column("paused", sa.Boolean(), nullable=False),
        sa.Column("fair_labels", sa.Boolean(), nullable=False),
        sa.Column("trial_share", sa.Float(), nullable=False),
        sa.Column("holdout_share", sa.Float(), nullable=False),
        sa.Column("log_share", sa.Float(), nullable=False),
        sa.Column("retention_days", sa.Float(), nullable=False),
        sa.Column("active_version", sa.Integer(), nullable=True),
        sa.Column("activated_at", sa.Float(), nullable=False),
        sa.Column("trial_version", sa.Integer(), nullable=True),
        sa.Column("shares_set_at", sa.Float(), nullable=False),
        sa.Column("example_count", sa.Integer(), nullable=False),
        sa.Column("label_changes", sa.Integer(), nullable=False),
        sa.Column("needs_run", sa.Boolean(), nullable=False),
        sa.Column("lacks_frame", sa.Boolean(), nullable=False),
        sa.Column("rechecked_for", sa.String(), nullable=True),
        sa.Column("stamp", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_task")),
    )
    op.create_table(
        "worker",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("seen_at", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_worker")),
    )
    op.create_table(
        "completion",
        sa.Column("task_id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("user_key", sa.String(), nullable=True),
        sa.Column("safety_key", sa.String(), nullable=True),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("response_id", sa.String(), nullable=True),
        sa.Column("reference_id", USER_TEXT, nullable=True),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=True),
        sa.Column("reason", sa.String(), nullable=True),
        sa.Column("side", sa.String(), nullable=True),
        sa.Column("unit", sa.String(), nullable=True),
        sa.Column("input_mark", sa.Integer(), nullable=True),
        sa.Column("request", sa.LargeBinary(), nullable=True),
        sa.Column("outputs", sa.JSON(), nullable=False),
        sa.Column("cut_off", sa.Boolean(), nullable=False),
        sa.Column("label", USER_TEXT, nullable=True),
        sa.Column("score", sa.Float(), nullable=True),
        sa.ForeignKeyConstraint(
            ["task_id"], ["task.id"], name=op.f("fk_completion_task_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_completion")),
    )
    op.create_index(
        op.f("ix_completion_safety_key"),
        "completion",
        ["safety_key"],
        sqlite_where=sa.text("safety_key IS NOT NULL"),
        postgresql_where=sa.text("safety_key IS NOT NULL"),
    )
    op.create_index(op.f("ix_completion_task_id_id"), "completion", ["task_id", "id"])
    op.create_index(
        op.f("ix_completion_task_id_id_score"),
        "completion",
        ["task_id", "id", "score"],
        sqlite_where=sa.text("score IS NOT NULL"),
        postgresql_where=sa.text("score IS NOT NULL"),
    )
    op.create_index(
        op.f("ix_completion_task_id_reference_id"),
        "completion",
        ["task_id", "reference_id"],
        sqlite_where=sa.text("reference_id IS NOT NULL"),
        postgresql_where=sa.text("reference_id IS NOT NULL"),
    )
    op.create_index(
        op.f("ix_completion_user_key"),
        "completion",
        ["user_key"],
        sqlite_where=sa.text("user_key IS NOT NULL"),
        postgresql_where=sa.text("user_key IS NOT NULL"),
    )
    op.create_table(
        "example",
        sa.Column("task_id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("user_key", sa.String(), nullable=True),
        sa.Column("safety_key", sa.String(), nullable=True),
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("identity", sa.String(), nullable=False),
        sa.Column("input_fingerprint", sa.String(), nullable=False),
        sa.Column("request", sa.LargeBinary(), nullable=False),
        sa.Column("output", USER_TEXT, nullable=False),
        sa.Column("references", sa.JSON(), nullable=False),
        sa.Column("shareable", sa.Boolean(), nullable=False),
        sa.Column("completion_id", sa.String(), nullable=True),
        sa.Column("praised", sa.Boolean(), nullable=False),
        sa.Column("corrects", sa.Boolean(), nullable=False),
        sa.Column("labelled_at", sa.Float(), nullable=False),
        sa.Column("misfit", sa.String(), nullable=True),
        sa.ForeignKeyConstraint(
            ["task_id"], ["task.id"], name=op.f("fk_example_task_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_example")),
        sa.UniqueConstraint("task_id", "identity", name=op.f("uq_example_task_id_identity")),
        sqlite_autoincrement=True,
    )
    op.create_index(
        op.f("ix_example_safety_key"),
        "example",
        ["safety_key"],
        sqlite_where=sa.text("safety_key IS NOT NULL"),
        postgresql_where=sa.text("safety_key IS NOT NULL"),
    )
    op.create_index(op.f("ix_example_task_id_id"), "example", ["task_id", "id"])
    op.create_index(
        op.f("ix_example_task_id_input_fingerprint"), "example", ["task_id", "input_fingerprint"]
    )
    op.create_index(
        op.f("ix_example_task_id_misfit"),
        "example",
        ["task_id", "misfit"],
        sqlite_where=sa.text("misfit IS NOT NULL"),
        postgresql_where=sa.text("misfit IS NOT NULL"),
    )
    op.create_index(
        op.f("ix_example_user_key"),
        "example",
        ["user_key"],
        sqlite_where=sa.text("user_key IS NOT NULL"),
        postgresql_where=sa.text("user_key IS NOT NULL"),
    )
    op.create_table(
        "reply",
        sa.Column("task_id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["task_id"], ["task.id"], name=op.f("fk_reply_task_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_reply")),
    )
    op.create_index(op.f("ix_reply_created_at"), "reply", ["created_at"])
    op.create_index(op.f("ix_reply_task_id_id"), "reply", ["task_id", "id"])
    op.create_table(
        "run",
        sa.Column("task_id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("trigger", sa.String(), nullable=False),
        sa.Column("method", sa.String(), nullable=False),
        sa.Column("params", sa.JSON(), nullable=False),
        sa.Column("seed", sa.BigInteger(), nullable=False),
        sa.Column("budget_tokens", sa.BigInteger(), nullable=False),
        sa.Column("time_limit_seconds", sa.Float(), nullable=False),
        sa.Column("label_changes", sa.Integer(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("progress", sa.String(), nullable=True),
        sa.Column("notes", sa.JSON(), nullable=False),
        sa.Column("advice", sa.JSON(), nullable=False),
        sa.Column("spent", sa.JSON(), nullable=False),
        sa.Column("reason", USER_TEXT, nullable=True),
        sa.Column("baseline_score", sa.Float(), nullable=True),
        sa.Column("score", sa.Float(), nullable=True),
        sa.Column("evidence", sa.JSON(), nullable=True),
        sa.Column("version", sa.Integer(), nullable=True),
        sa.Column("challenges", sa.Integer(), nullable=True),
        sa.Column("awaits", sa.String(), nullable=True),
        sa.Column("finished_at", sa.Float(), nullable=True),
        sa.ForeignKeyConstraint(
            ["task_id"], ["task.id"], name=op.f("fk_run_task_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_run")),
    )
    op.create_index(op.f("ix_run_finished_at"), "run", ["finished_at"])
    op.create_index(op.f("ix_run_status"), "run", ["status"])
    op.create_index(
        op.f("ix_run_task_id_awaits"),
        "run",
        ["task_id", "awaits"],
        sqlite_where=sa.text("awaits IS NOT NULL"),
        postgresql_where=sa.text("awaits IS NOT NULL"),
    )
    op.create_index(op.f("ix_run_task_id_id"), "run", ["task_id", "id"])
    op.create_index(
        "one_unfinished_run_per_task",
        "run",
        ["task_id"],
        unique=True,
        sqlite_where=sa.text("status IN ('queued', 'running')"),
        postgresql_where=sa.text("status IN ('queued', 'running')"),
    )
    op.create_table(
        "version",
        sa.Column("task_id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("block", sa.JSON(), nullable=False),
        sa.Column("model", USER_TEXT, nullable=True),
        sa.Column("frame", sa.JSON(), nullable=True),
        sa.Column("evidence", sa.JSON(), nullable=True),
        sa.Column("withdrawn", sa.Boolean(), nullable=False),
        sa.Column("rolled_back", sa.Boolean(), nullable=False),
        sa.Column("replaced", sa.Integer(), nullable=True),
        sa.ForeignKeyConstraint(
            ["task_id"], ["task.id"], name=op.f("fk_version_task_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_version")),
        sa.UniqueConstraint("task_id", "number", name=op.f("uq_version_task_id_number")),
    )
    op.create_table(
        "difference",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.String(), nullable=False),
        sa.Column("example_id", sa.Integer(), nullable=False),
        sa.Column("before", USER_TEXT, nullable=False),
        sa.Column("after", USER_TEXT, nullable=False),
        sa.Column("is_fixed", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(
            ["example_id"],
            ["example.id"],
            name=op.f("fk_difference_example_id"),
            ondelete="CASCADE",
        ),
        sa.ForeignKeyConstraint(
            ["run_id"], ["run.id"], name=op.f("fk_difference_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_difference")),
    )
    op.create_index(op.f("ix_difference_example_id"), "difference", ["example_id"])
    op.create_index(op.f("ix_difference_run_id"), "difference", ["run_id"])
    op.create_table(
        "question",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.String(), nullable=False),
        sa.Column("completion_id", sa.String(), nullable=False),
        sa.Column("input_fingerprint", sa.String(), nullable=True),
        sa.Column("before", USER_TEXT, nullable=False),
        sa.Column("after", USER_TEXT, nullable=False),
        sa.ForeignKeyConstraint(
            ["completion_id"],
            ["completion.id"],
            name=op.f("fk_question_completion_id"),
            ondelete="CASCADE",
        ),
        sa.ForeignKeyConstraint(
            ["run_id"], ["run.id"], name=op.f("fk_question_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_question")),
    )
    op.create_index(op.f("ix_question_completion_id"), "question", ["completion_id"])
    op.create_index(op.f("ix_question_run_id"), "question", ["run_id"])
