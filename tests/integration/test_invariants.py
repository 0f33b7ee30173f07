"""A stateful property test: the guarantees hold after every step of a random sequence.

Each input and private label has a unique marker, and a model tracks which markers are shareable or
erased. For a longer search, raise TEST_SEED_COUNT, and TEST_STEP_COUNT up to 60.
"""

import itertools
import os
import re
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import pytest

from tests.support.fake_backend import (
    INSTRUCTION,
    TEAMS,
    FakeBackend,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
)
from tests.support.server import QUICK_AUTO_METHOD, QUICK_PIAST_PARAMS, Server, Task, wait_until
from tests.support.storage import dump_storage

SEED_COUNT = int(os.environ.get("TEST_SEED_COUNT", 2))
MAX_STEP_COUNT = 60
STEP_COUNT = int(os.environ.get("TEST_STEP_COUNT", 16))
MARKER = re.compile(r"zq[a-j]+x")


def respond(body):
    """Echo the input where there is no block, so that outputs and caches hold markers too."""
    if is_generator_request(body):
        return answer_from_examples(body)
    text = body["messages"][-1]["content"]
    if not (demonstrations := get_demonstrations(body)):
        return text
    # A larger block is better, so that later runs also find something to promote. Real examples
    # are better than generated ones, so that blocks quote markers.
    real_count = sum(bool(MARKER.search(str(row))) for row in demonstrations)
    is_correct = sum(text.encode()) % 16 < 3 + min(len(demonstrations), 4) + real_count
    return text.split()[-1] if is_correct else "no idea"


@dataclass
class Row:
    marker: str
    team: str
    user: str | None
    completion_ids: list[str] = field(default_factory=list)
    explicit_output: str | None = None
    shareable: bool | None = None
    """What the operator said about this example. None leaves it to `share_examples`."""

    @property
    def text(self):
        return f"{self.marker} on {self.team}"


class Simulation:
    def __init__(self, server, backend, remote, seed):
        self.server, self.backend, self.remote = server, backend, remote
        self.task, self.random, self.sends_user = Task(server, "stateful"), Random(seed), seed % 2
        self.rows, self.numbers, self.share_examples = {}, itertools.count(), False
        self.erased_markers, self.ever_shareable_markers = set(), set()
        self.operator_choices = []

    # The operations.

    def send_labelled_traffic(self, count=8):
        for row in self.create_rows(count):
            self.send_request(row)
            self.send_output(row, row.team)

    def send_unlabelled_traffic(self):
        for row in self.create_rows(3):
            self.send_request(row)
        self.task.wait_for_completions(sum(len(row.completion_ids) for row in self.rows.values()))

    def send_private_label(self):
        (row,) = self.create_rows(1)
        self.send_request(row)
        self.send_output(row, f"{row.marker}@example.com")

    def correct_label(self):
        if row := self.choose_row(lambda row: row.completion_ids):
            self.send_output(row, self.random.choice(TEAMS))

    def send_scores(self):
        if row := self.choose_row(lambda row: row.completion_ids and row.explicit_output):
            self.send_request(row)
            for score in self.random.choice([(1,), (0,), (1, 0)]):
                self.task.send_feedback(
                    completion_id=row.completion_ids[-1], score=score
                ).raise_for_status()

    def upload_examples(self):
        self.upload_rows(10, shareable=self.random.choice([None, True, True, False]))

    def upload_rows(self, count, shareable):
        rows = self.create_rows(count)
        body = [{"input": row.text, "output": row.team, "user": row.user} for row in rows]
        params = {} if shareable is None else {"shareable": shareable}
        self.task.upload_examples(body, **params).raise_for_status()
        for row in rows:
            row.explicit_output, row.shareable = row.team, shareable

    def toggle_task_sharing(self):
        self.share_examples = not self.share_examples
        self.task.update_settings(share_examples=self.share_examples)

    def set_example_sharing(self):
        if row := self.choose_served_row():
            row.shareable = not self.is_shareable(row)
            self.task.api.patch(
                self.get_example_path(row), json={"shareable": row.shareable}
            ).raise_for_status()

    def change_settings(self):
        self.task.update_settings(
            promotion=self.random.choice(["auto", "auto", "manual"]),
            instruction=self.random.choice([None, INSTRUCTION]),
        )

    def start_run(self):
        """Leave it running, so that the next steps race with it."""
        params = QUICK_PIAST_PARAMS | {"examples": self.random.randint(3, 8), "iterations": 0}
        body = self.random.choice([{"method": "piast", "params": params}, QUICK_AUTO_METHOD])
        seed = self.random.getrandbits(16)
        response = self.task.api.post(f"{self.task.path}/runs", json=body | {"seed": seed})
        assert response.status_code in (200, 409), response.text

    def finish_run(self):
        self.start_run()
        self.task.wait_for_run(timeout_seconds=120)

    def promote_real_examples(self):
        """Serve a block that quotes examples, among as many that are marked as private."""
        self.upload_rows(40, shareable=False)
        self.toggle_task_sharing()
        self.task.start_run(**QUICK_AUTO_METHOD)
        assert self.task.wait_for_run(timeout_seconds=120)["status"] == "promoted"
        assert wait_until(self.find_served_markers)

    def approve_version(self):
        if numbers := [row["number"] for row in self.task.list_items("versions")]:
            body = {"version": self.random.choice(numbers[-2:])}
            self.record_choice(self.task.api.put(f"{self.task.path}/active", json=body))

    def roll_back(self):
        self.record_choice(self.task.api.post(f"{self.task.path}/rollback"))

    def erase_example(self):
        if row := self.choose_served_row():
            self.erase_rows(self.get_example_path(row), [row])

    def erase_completion(self):
        if row := self.choose_row(lambda row: row.completion_ids):
            self.erase_rows(f"{self.task.path}/completions/{row.completion_ids[0]}", [row])

    def erase_user(self):
        if row := self.choose_row(lambda row: row.user):
            rows = [other for other in self.rows.values() if other.user == row.user]
            self.erase_rows(f"/v1/users/{row.user}", rows)

    # The invariants.

    def check_private_text_stays_private(self):
        shareable_markers = {row.marker for row in self.rows.values() if self.is_shareable(row)}
        self.ever_shareable_markers |= shareable_markers
        for pin in ["", *(str(row["number"]) for row in self.task.list_items("versions"))]:
            headers = {"X-Shotcaller-Log": "false", "X-Shotcaller-Version": pin}
            assert (
                self.send_and_find_markers("a stranger on billing", extra_headers=headers)
                <= shareable_markers
            )
        self.check_private_text_reached_no_endpoint()

    def check_erased_text_is_gone(self):
        assert self.erased_markers.isdisjoint(MARKER.findall(dump_storage(self.server)))
        assert self.erased_markers.isdisjoint(
            find_markers(self.backend.requests + self.remote.requests)
        )

    def check_explicit_outputs_are_kept(self):
        stored = {row["input"]: row["output"] for row in self.task.list_items("examples")}
        assert stored == {
            row.text: row.explicit_output for row in self.rows.values() if row.explicit_output
        }

    def check_active_version_is_justified(self):
        entries = self.task.api.get("/v1/audit", params={"limit": 1000}).json()["data"][::-1]
        versions = {row["number"]: row for row in self.task.list_items("versions")}
        runs = {f"Run {run['id']}": run for run in self.task.list_items("runs")}
        active_version, operator_changes = None, []
        for entry in (entry for entry in entries if "after" in entry["details"]):
            assert entry["details"]["before"] == active_version
            baseline, active_version = active_version, entry["details"]["after"]
            if entry["action"] == "withdrawn":
                assert (active_version, versions[baseline]["withdrawn"]) == (None, True)
            elif entry["by"] != "optimizer":
                operator_changes.append(active_version)
            else:
                run = runs[entry["reason"]]
                tested_against = (
                    run["challenges"] or versions[active_version]["evidence"]["against"]
                )
                assert (run["version"], tested_against) == (active_version, baseline)
                assert run["evidence"]["p_value"] <= run["evidence"]["level"]
        # Choosing the version that is already active changes nothing, and is not audited.
        remaining_choices = iter(self.operator_choices)
        assert all(number in remaining_choices for number in operator_changes)
        if not any(run["status"] in ("queued", "running") for run in runs.values()) and (
            len(entries)
            == len(self.task.api.get("/v1/audit", params={"limit": 1000}).json()["data"])
        ):
            assert self.task.get_state()["active_version"] == active_version

    # The model.

    def create_rows(self, count):
        rows = []
        for number in itertools.islice(self.numbers, count):
            marker = "zq" + "".join("abcdefghij"[int(digit)] for digit in f"{number:04}") + "x"
            user = f"user-{self.random.randrange(30)}" if self.sends_user else None
            rows.append(Row(marker, self.random.choice(TEAMS), user))
        self.rows |= {row.marker: row for row in rows}
        return rows

    def choose_row(self, predicate):
        return self.random.choice([row for row in self.rows.values() if predicate(row)] or [None])

    def find_served_markers(self):
        return self.send_and_find_markers(
            "a stranger on returns", extra_headers={"X-Shotcaller-Log": "false"}
        )

    def choose_served_row(self):
        """Prefer an example that the active version quotes, since removing it matters most."""
        markers = self.find_served_markers()
        return self.choose_row(
            lambda row: row.explicit_output and (not markers or row.marker in markers)
        )

    def is_shareable(self, row):
        return bool(row.explicit_output) and (
            self.share_examples if row.shareable is None else row.shareable
        )

    def get_example_path(self, row):
        (example,) = [e for e in self.task.list_items("examples") if e["input"] == row.text]
        return f"{self.task.path}/examples/{example['id']}"

    def send_request(self, row):
        fields = {"user": row.user} if row.user else {}
        row.completion_ids.append(self.task.send_chat(row.text, **fields).parse().id)

    def send_and_find_markers(self, text, **fields):
        self.task.send_chat(text, **fields)
        return find_markers([r for r in self.backend.chat_requests if not r.is_from_optimizer][-1:])

    def send_output(self, row, output):
        self.task.send_feedback(
            completion_id=row.completion_ids[-1], output=output
        ).raise_for_status()
        if row.shareable and output != row.explicit_output:
            row.shareable = None
        row.explicit_output = output

    def record_choice(self, response):
        assert response.status_code in (200, 409), response.text
        if response.is_success:
            self.operator_choices.append(response.json()["active_version"])

    def erase_rows(self, path, rows):
        self.task.api.delete(path).raise_for_status()
        self.check_private_text_reached_no_endpoint()
        self.backend.requests.clear()
        self.remote.requests.clear()
        for row in rows:
            self.erased_markers.add(self.rows.pop(row.marker).marker)

    def check_private_text_reached_no_endpoint(self):
        assert find_markers(self.remote.requests) <= self.ever_shareable_markers


def find_markers(requests):
    return {marker for request in requests for marker in MARKER.findall(request.raw_body.decode())}


OPERATION_WEIGHTS = {
    Simulation.send_labelled_traffic: 2,
    Simulation.send_unlabelled_traffic: 1,
    Simulation.send_private_label: 1,
    Simulation.correct_label: 2,
    Simulation.send_scores: 2,
    Simulation.upload_examples: 2,
    Simulation.toggle_task_sharing: 2,
    Simulation.set_example_sharing: 2,
    Simulation.change_settings: 2,
    Simulation.start_run: 3,
    Simulation.finish_run: 4,
    Simulation.approve_version: 2,
    Simulation.roll_back: 2,
    Simulation.erase_example: 2,
    Simulation.erase_completion: 1,
    Simulation.erase_user: 1,
}
# A short random sequence rarely reaches a version that quotes examples, where leaks can occur.
INITIAL_OPERATIONS = [
    Simulation.promote_real_examples,
    Simulation.erase_example,
    Simulation.set_example_sharing,
]


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_guarantees_hold_after_every_step(tmp_path, backend, seed):
    with FakeBackend() as remote:
        backend.respond = respond
        with Server(tmp_path, "--backend", backend.url, writer__url=remote.url) as server:
            simulation = Simulation(server, backend, remote, seed)
            simulation.send_labelled_traffic(count=40)
            operations = list(Counter(OPERATION_WEIGHTS).elements()) * 2
            random_operations = simulation.random.sample(operations, MAX_STEP_COUNT)[:STEP_COUNT]
            for operation in INITIAL_OPERATIONS + random_operations:
                print(operation.__name__)
                operation(simulation)
                simulation.check_private_text_stays_private()
                simulation.check_erased_text_is_gone()
                simulation.check_explicit_outputs_are_kept()
                simulation.check_active_version_is_justified()
            print([(r["status"], r["reason"]) for r in simulation.task.list_items("runs")])
    assert "Traceback" not in server.log_path.read_text()
