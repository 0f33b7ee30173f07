import re
from contextlib import closing

import pytest

from core.settings import OptimizerSettings
from optimizer.lifecycle.runs import TRANSITIONS, RunRequest, create_run, transition_run
from store import tasks
from store.database import Database
from store.run_state import RunState, RunTrigger
from tests.support.paths import REPOSITORY_ROOT


def test_finished_run_cannot_be_queued_again(tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/runs.db")) as database:
        database.migrate()
        with database.write() as session:
            task = tasks.get_or_create_task(session, "any")
            run = create_run(session, task, RunRequest(), OptimizerSettings(), RunTrigger.REQUEST)
            transition_run(session, run, RunState.CANCELLED, "Cancelled.")
            with pytest.raises(ValueError, match="from cancelled to queued"):
                transition_run(session, run, RunState.QUEUED)


def test_architecture_page_lists_every_transition():
    page = (REPOSITORY_ROOT / "docs" / "architecture.md").read_text()
    documented = {
        RunState[source]: {RunState[name] for name in re.findall(r"`([A-Z_]+)`", targets)}
        for source, targets in re.findall(r"^\| `([A-Z_]+)` \|.*\| (`.*`) \|$", page, re.MULTILINE)
    }
    assert documented == TRANSITIONS
