"""Store blocks as lists of components, and give runs one state and a redactable reason."""

import re
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# Revision 0001 stored reasons and notes as plain text. They quote users in these positions only.
_UNTRUSTED_TEXT = re.compile(r"((?<=answered \d\d\d: ).*|(?<=“).*(?=”))", re.DOTALL)
_KIND_BY_TRIGGER = {"check": "drift-check", "change": "revalidation"}


def upgrade() -> None:
    _upgrade_versions()
    _upgrade_runs()


def _upgrade_versions() -> None:
    # With a new name, a process of the previous release fails to read a block, and keeps serving
    # its cached versions. With the old name it would read every block as empty.
    op.alter_column("version", "block", new_column_name="prompt_block")
    connection = op.get_bind()
    version = sa.table("version", sa.column("id"), sa.column("prompt_block", sa.JSON()))
    # One at a time, since each may hold a large corpus.
    for version_id in connection.scalars(sa.select(version.c.id)).all():
        is_this_row = version.c.id == version_id
        block = connection.scalars(sa.select(version.c.prompt_block).where(is_this_row)).one()
        connection.execute(
            version.update().where(is_this_row).values(prompt_block=_convert_block(block))
        )


def _convert_block(block: dict[str, Any]) -> dict[str, Any]:
    components = []

    def add_component(type_name: str, rows: list[Any], **data: Any) -> None:
        example_ids = sorted({row["example_id"] for row in rows} - {None})
        components.append({"type": type_name, "source_example_ids": example_ids, "data": data})

    if block["instruction"]:
        add_component("instruction", [], text=block["instruction"], example_ids=[])
    if examples := block["examples"]:
        add_component("fixed-examples", examples, demonstrations=examples)
    if nearest := block["nearest"]:
        pool = nearest["pool"]
        outputs = [row["output"] for row in pool["examples"]]
        corpus = {
            "demonstrations": pool["examples"],
            "user_pattern": pool["template"],
            # The rule that the version was validated with, so that it retrieves the same rows.
            "has_classes": len(set(outputs)) <= min(0.6 * len(outputs), 256),
            "embedding_model": pool["model"],
            "embeddings": pool["embeddings"],
        }
        add_component(
            "retrieval",
            pool["examples"],
            corpus=corpus,
            count=nearest["count"],
            output_weight=nearest["guidance"],
        )
    return {"layout": block["layout"], "components": components}


def _upgrade_runs() -> None:
    op.add_column("run", sa.Column("kind", sa.String(), nullable=False, server_default="search"))
    op.add_column("run", sa.Column("reason_parts", sa.JSON(), nullable=True))
    op.add_column("run", sa.Column("baseline_version", sa.Integer(), nullable=True))
    connection = op.get_bind()
    run = sa.Table("run", sa.MetaData(), autoload_with=connection)
    task = sa.table("task", sa.column("id"), sa.column("active_version"))
    query = sa.select(run, task.c.active_version).join(task, task.c.id == run.c.task_id)
    for row in connection.execute(query).all():
        reason = row.reason.decode() if isinstance(row.reason, bytes) else row.reason
        is_resolving = row.awaits and row.status in ("queued", "running")
        values = {
            "status": _convert_state(row),
            "kind": "label-resolution"
            if is_resolving
            else _KIND_BY_TRIGGER.get(row.trigger, "search"),
            "reason_parts": sa.null() if reason is None else _split_untrusted_text(reason),
            "notes": [_split_untrusted_text(note) for note in row.notes],
            # Any change of the active version closed a proposal, so this is still its baseline.
            "baseline_version": row.active_version if row.awaits else None,
            "progress": None if row.status == "cancelled" else row.progress,
        }
        connection.execute(run.update().where(run.c.id == row.id).values(values))
    op.drop_index("ix_run_task_id_awaits", "run")
    with op.batch_alter_table("run") as table:
        table.drop_column("awaits")
        table.drop_column("reason")
        table.alter_column("kind", server_default=None)


def _convert_state(row: sa.Row[Any]) -> str:
    if row.status == "proposed" and row.awaits:
        return "awaiting-labels" if row.awaits == "labels" else "awaiting-ab-test"
    if row.status == "promoted" and row.challenges:
        return "rolled-back"
    if row.status == "rejected" and (row.challenges or row.trigger == "check"):
        return "retained"
    return str(row.status)


def _split_untrusted_text(text: str) -> list[Any]:
    parts = _UNTRUSTED_TEXT.split(text)
    return [{"untrusted": part} if index % 2 else part for index, part in enumerate(parts) if part]
