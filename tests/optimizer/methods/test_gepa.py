"""GEPA on a backend whose outputs are correct only if the system prompt has `RULE`."""

import asyncio
import json
import re
import threading
from contextlib import suppress

import pytest

from benchmarks.quality.measurement import Dataset, evaluate_method
from core.errors import OutOfBudgetError
from optimizer.methods.gepa.thread_bridge import ThreadBridge
from optimizer.scorers.base import Scorer, ScorerInput
from optimizer.scorers.reasons import explain_score
from tests.models.test_evaluations import run_evaluation
from tests.support.fake_backend import answer_from_examples, is_generator_request
from tests.support.server import AUTO_METHOD, QUICK_AUTO_METHOD, wait_until
from tests.support.storage import dump_tables

SYSTEM_PROMPT = "Reply to the customer."
RULE = "Always name the ticket and promise a call."
GEPA_METHOD = {"method": "gepa", "params": {}}


def make_reply(number):
    return f"We have received ticket {number} and will call you about it very soon"


def make_rows(count, start=0, prefix="public"):
    return [
        {"input": f"{prefix}{n} is broken", "output": make_reply(n), "comment": f"{prefix} note{n}"}
        for n in range(start, start + count)
    ]


def is_reflection_request(body):
    return "<guidance>" in body["messages"][-1]["content"]


def get_ticket_number(body):
    match = re.search(r"\d+", body["messages"][-1]["content"])
    return int(match[0]) if match else 0


def respond_to_gepa(body):
    if is_reflection_request(body):
        return RULE
    if is_generator_request(body):
        return answer_from_examples(body)
    has_rule = RULE in body["messages"][0]["content"]
    return make_reply(get_ticket_number(body)) if has_rule else "no idea"


def get_reflection_prompts(backend):
    bodies = (call.body for call in backend.chat_requests)
    return [body["messages"][-1]["content"] for body in bodies if is_reflection_request(body)]


def find_read_ids(task, prompt):
    return {row["id"] for row in task.list_items("examples") if f">{row['input']}<" in prompt}


@pytest.fixture
def shared_task(task, backend):
    backend.respond = respond_to_gepa
    task.update_settings(instruction=SYSTEM_PROMPT, model="small", scorer="rouge")
    task.upload_examples(make_rows(40), shareable=True).raise_for_status()
    return task


def test_writer_reads_only_shareable_failures_with_comments(shared_task, backend, server):
    task = shared_task
    task.upload_examples(make_rows(20, start=40, prefix="private"))
    run = task.run_to_completion(**GEPA_METHOD)
    assert (run["status"], run["baseline_score"], run["score"]) == ("promoted", 0, 1)
    (prompt,) = get_reflection_prompts(backend)
    assert "<comment>public note" in prompt
    assert "length in words is 2 instead of 13" in prompt
    assert "private" not in prompt
    (version,) = task.list_items("versions")
    assert (version["instruction"], version["method"]) == (RULE, "gepa")
    assert set(version["instruction_example_ids"]) == find_read_ids(task, prompt)
    assert RULE not in server.log_path.read_text()
    (result,) = run_evaluation(task, versions=[1])["results"]
    assert (result["count"], result["skipped"]) == (57, 3)


@pytest.mark.parametrize("action", ["erase", "unshare"])
def test_instruction_is_revoked_with_an_example_of_its_ancestor(
    shared_task, backend, server, action
):
    task, revisions = shared_task, []

    def respond(body):
        if is_reflection_request(body):
            revisions.append(f"Follow the rule number {len(revisions) + 1} of {task.name}.")
            return revisions[-1]
        match = re.search(r"rule number (\d)", body["messages"][0]["content"])
        words = make_reply(get_ticket_number(body)).split()
        return " ".join(words[: 7 * int(match[1])]) if match else "no idea"

    backend.respond = respond
    assert task.run_to_completion(**GEPA_METHOD)["status"] == "promoted"
    first_ids, second_ids = (find_read_ids(task, text) for text in get_reflection_prompts(backend))
    (version,) = task.list_items("versions")
    assert version["instruction"] == revisions[1]
    assert set(version["instruction_example_ids"]) == first_ids | second_ids

    path = f"{task.path}/examples/{min(first_ids - second_ids)}"
    if action == "erase":
        task.api.delete(path).raise_for_status()
        assert not re.search(rf"rule number \d of {task.name}\.", dump_tables(server))
    else:
        task.api.patch(path, json={"shareable": False}).raise_for_status()
    (version,) = task.list_items("versions")
    assert (version["instruction"], task.get_state()["active_version"]) == ("", None)


def test_auto_records_that_gepa_revised_its_block(shared_task):
    assert shared_task.run_to_completion(**AUTO_METHOD)["status"] == "promoted"
    (version,) = shared_task.list_items("versions")
    assert (version["instruction"], version["method"]) == (RULE, "auto+gepa")


def test_instruction_depends_on_a_demonstration_that_a_failure_repeated(shared_task, backend):
    task = shared_task
    backend.respond = lambda body: "We have" if len(body["messages"]) > 2 else "no idea"
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["version"] == 1
    demonstration = task.list_items("versions")[0]["examples"][0]

    def respond(body):
        if is_reflection_request(body):
            return f"{RULE} Never say {demonstration['input']}."
        is_copying = len(body["messages"]) > 2 and RULE not in body["messages"][0]["content"]
        return f"We have {demonstration['input']}" if is_copying else respond_to_gepa(body)

    backend.respond = respond
    assert task.run_to_completion(**GEPA_METHOD, seed=2)["version"] == 2
    (prompt,) = get_reflection_prompts(backend)
    (version,) = [row for row in task.list_items("versions") if row["number"] == 2]
    assert demonstration in version["examples"]
    indirect_ids = set(version["instruction_example_ids"]) - find_read_ids(task, prompt)
    assert indirect_ids == {demonstration["example_id"]}


def test_output_for_a_borrowed_system_prompt_is_not_read(task, backend):
    backend.respond = lambda body: (
        RULE if is_reflection_request(body) else body["messages"][0]["content"]
    )
    for n in range(24):
        system = f"{SYSTEM_PROMPT} Be polite and brief. The account is canary{n * 7919}."
        task.send_chat(f"question {n}", system=system, user=f"user{n}")
    task.wait_for_completions(24)
    task.update_settings(scorer="rouge")
    task.upload_examples(make_rows(30), shareable=True).raise_for_status()
    run = task.run_to_completion(method="gepa", params={"iterations": 1})
    prompts = get_reflection_prompts(backend)
    assert len(prompts) == 1, run["reason"]
    assert "canary" not in prompts[0]


def test_comment_on_a_shared_input_is_erased_with_its_author(task, server):
    for user in ("ann", "bob"):
        completion = task.send_chat("it is broken", user=f"{task.name}-{user}").parse()
        task.send_feedback(
            completion_id=completion.id, output="billing", comment=f"remark of {user}"
        ).raise_for_status()
    task.api.delete(f"/v1/users/{task.name}-bob").raise_for_status()
    assert "remark of bob" not in dump_tables(server)


def test_run_says_that_there_is_nothing_to_read(task, backend):
    backend.respond = respond_to_gepa
    task.update_settings(instruction=SYSTEM_PROMPT, model="small", scorer="rouge")
    task.upload_examples(make_rows(50))
    waiting_for = task.get_state()["waiting_for"]
    run = task.run_to_completion(**GEPA_METHOD)
    assert run["status"] == "rejected"
    assert "nothing to read" in run["reason"]
    assert task.get_state()["waiting_for"] == waiting_for
    run = task.run_to_completion(method="auto", params={"rounds": 1})
    assert any("nothing to read" in note for note in run["notes"])
    assert get_reflection_prompts(backend) == []


def test_run_says_that_no_revision_helped(shared_task, backend):
    backend.respond = lambda body: f"Try harder, number {body.get('seed', 'none')}."
    run = shared_task.run_to_completion(method="gepa", params={"iterations": 3})
    assert run["status"] == "rejected"
    assert "None of the writer's 3 revisions" in run["reason"]


def test_run_is_cancelled_during_a_reflection(shared_task, backend):
    async def respond(body):
        await asyncio.sleep(60 * is_reflection_request(body))
        return "no idea"

    backend.respond = respond
    run = shared_task.start_run(**GEPA_METHOD)
    wait_until(lambda: get_reflection_prompts(backend))
    shared_task.api.delete(f"{shared_task.path}/runs/{run['id']}").raise_for_status()
    assert shared_task.wait_for_run()["status"] == "cancelled"


@pytest.mark.parametrize("error_type", [OutOfBudgetError, asyncio.CancelledError])
def test_error_ends_a_thread_that_catches_every_exception(error_type):
    async def interrupt_call():
        if error_type is OutOfBudgetError:
            raise OutOfBudgetError
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    async def run_bridge():
        bridge = ThreadBridge()

        def retry_forever():
            while True:
                with suppress(Exception):
                    bridge.call_async(interrupt_call)

        await bridge.run_thread(retry_forever, "bridged")

    with pytest.raises(error_type):
        asyncio.run(run_bridge())
    assert "bridged" not in [thread.name for thread in threading.enumerate()]


def encode_call(name, **arguments):
    return json.dumps([{"name": name, "arguments": arguments}])


@pytest.mark.parametrize(
    ("scorer", "label", "output", "expected_reason"),
    [
        (
            "json-fields",
            '{"city": "Oslo", "day": 1, "size": 2}',
            '{"city": "Rome", "day": 1, "note": "x"}',
            "Missing fields: size. Unexpected fields: note. Wrong fields: city.",
        ),
        ("json-fields", '{"city": "Oslo"}', "It is Oslo.", "The output is not pure JSON."),
        (
            "tool-call",
            encode_call("book", day=1),
            encode_call("cancel", day=1),
            "Missing tool calls: book. Unexpected tool calls: cancel.",
        ),
        (
            "tool-call",
            encode_call("book", day=1),
            encode_call("book", day=2),
            "Wrong fields: book.day.",
        ),
        ("set", "a, b", "a, c", "Missing items: b. Unexpected items: c."),
        ("custom", "a b", "c d", ""),
    ],
)
def test_reason_names_what_differs(scorer, label, output, expected_reason):
    scorer_input = ScorerInput("input", output, (label,))
    assert asyncio.run(explain_score(Scorer(scorer, None), scorer_input, None)) == expected_reason


def test_benchmark_runs_the_library_alone(server, backend):
    def respond(body):
        is_reflection = len(body["messages"]) == 1
        return f"```\n{RULE}\n```" if is_reflection else respond_to_gepa(body)

    backend.respond = respond
    dataset = Dataset(
        "replies", SYSTEM_PROMPT, "rouge", make_rows(12), make_rows(4, 12), "small", 0
    )
    result = evaluate_method(server.api, dataset, "gepa-alone:calls=15", None)
    assert result["scores"] == [1] * 4
