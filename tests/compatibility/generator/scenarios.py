"""Drive the released server into every stored state. Each scenario fills one task."""

import asyncio
import itertools
import json
import random

from starlette.responses import JSONResponse

from tests.compatibility.generator.traffic import (
    FILLER_WORDS,
    PRODUCTS,
    TOOLS,
    build_classifier,
    build_retrieval_handler,
    get_last_text,
    get_team,
    run_expecting,
    send_corrections,
    send_requested_labels,
    send_scores,
    send_traffic,
    upload_products,
)
from tests.compatibility.snapshot import BACKEND_ERROR_MARKER
from tests.harness import Task, eventually, messages, tickets, user
from tests.scripted import INSTRUCTION, completion, is_writing, learner, refusal

AUTO = {"method": "auto", "params": {}}
SPECIAL_TEXT = "nul \x00 emoji \U0001f4e6 é"


def create_fixed_turns(task, backend):
    task.teach(tickets(40), temperature=0, max_tokens=8)
    run_expecting(task, "promoted")
    assert run_expecting(task, "rejected")["evidence"] is None


def create_styled_version(task, backend, system_prompt_cue):
    def respond(body):
        if is_writing(body):
            return learner(body)
        has_cue = system_prompt_cue in body["messages"][0]["content"]
        return get_last_text(body).split()[-1] if has_cue else "no"

    backend.answer = respond
    task.teach(tickets(60))
    run_expecting(task, "promoted", **AUTO)
    return task.listed("versions")[0]


def create_fixed_inline(task, backend):
    assert create_styled_version(task, backend, "Output: ")["layout"] == "inline"


def create_fixed_instruction(task, backend):
    assert create_styled_version(task, backend, "the label alone")["instruction"]


def create_tool_calls(task, backend):
    def respond(body):
        if is_writing(body):
            return learner(body)
        if "chat_template_kwargs" in body:
            return json.dumps({"item": "pen", "count": 2})
        if len(body["messages"]) == 2:
            return "I cannot order."
        arguments = json.dumps({"item": get_last_text(body), "count": 1})
        function = {"name": "order", "arguments": arguments}
        call = {"id": "c", "type": "function", "function": function}
        return JSONResponse(completion({"role": "assistant", "tool_calls": [call]}))

    backend.answer = respond
    items = [f"secret{n}" for n in range(40)]
    rows = [
        {"input": item, "output": {"name": "order", "arguments": {"item": item, "count": 1}}}
        for item in items
    ]
    task.teach(rows, tools=TOOLS)
    run_expecting(task, "promoted")


def create_templated(task, backend):
    """Store a request template with variable parts and the application's own demonstration."""

    def respond(body):
        if is_writing(body):
            return learner(body)
        has_block = "made-up" in str(body)
        return get_last_text(body).partition(" on ")[2].split()[0] if has_block else "no idea"

    backend.answer = respond
    opening = [user("a sample"), {"role": "assistant", "content": "unknown"}]
    for number, row in enumerate(tickets(60)):
        system = {"role": "system", "content": f"{INSTRUCTION} The customer is c{number}."}
        ticket = user(f"Please read this ticket: {row['input']} (end of the ticket)")
        task.teach([row], messages=[system, *opening, ticket])
    run_expecting(task, "promoted")
    frame = task.listed("versions")[0]["frame"]
    assert (frame["opening"], len(frame["system"])) == (1, 2), frame


def create_retrieval_classes(task, backend):
    backend.answer = build_retrieval_handler(get_team)
    upload_products(task, get_team)
    # Further rounds would set `guidance` to 0, which the next scenario already stores.
    run_expecting(task, "promoted", method="auto", params={"rounds": 0})
    (version,) = task.listed("versions")
    assert (version["nearest"]["guidance"], version["examples"]) == (2, []), version


def create_retrieval_and_fixed(task, backend):
    backend.answer = build_retrieval_handler(get_team, needs_fixed_examples=True)
    upload_products(task, get_team)
    run_expecting(task, "promoted", **AUTO)
    (version,) = task.listed("versions")
    assert (bool(version["nearest"]), bool(version["examples"])) == (True, True), version


def create_retrieval_text(task, backend):
    def build_output(number):
        words = " ".join(random.Random(-number).sample(FILLER_WORDS, 3))
        # Retrieval orders demonstrations differently if their outputs contain an identifier.
        suffix = f" for secret{number}" if number % 5 < 2 else ""
        return f"we will send the {PRODUCTS[number % 24]} with {words}{suffix}"

    backend.answer = build_retrieval_handler(build_output)
    upload_products(task, build_output)
    run_expecting(task, "promoted", **AUTO)
    assert task.listed("versions")[0]["nearest"]


def create_hand_written(task, backend):
    tool_call = {"name": "order", "arguments": {"item": "pen", "count": 2}}
    task.activate([{"input": SPECIAL_TEXT, "output": "billing"}], instruction="Be brief.")
    task.activate([{"input": "two pens", "output": tool_call}], layout="inline")
    task.activate([{"input": "two pens", "output": tool_call}])
    task.activate([], instruction=f"Only an instruction: {SPECIAL_TEXT}")
    task.api.post(f"{task.path}/rollback", params={"reason": SPECIAL_TEXT}).raise_for_status()


def create_settings(task, backend):
    """Store a value other than the default for every task setting."""
    task.change(
        model="small",
        instruction=f"Route it. {SPECIAL_TEXT}",
        scorer="chrf",
        method="adv-icl",
        share_examples=True,
        budget_tokens=5_000_000_000,
        max_block_tokens=500,
        promotion="manual",
        pinned=True,
        paused=True,
        fair_labels=True,
        trial_share=0.25,
        holdout_share=0.125,
        log_share=0.5,
        retention_days=90.5,
    )


def create_manual_promotion(task, backend):
    task.teach(tickets(40))
    task.change(promotion="manual")
    run_expecting(task, "proposed")


def create_withdrawn(task, backend):
    task.teach(tickets(60))
    task.change(share_examples=True)
    run_expecting(task, "promoted", **AUTO)
    task.change(share_examples=False)
    assert task.listed("versions")[0]["withdrawn"]


def create_rejected(task, backend):
    task.upload(tickets(6))
    task.change(instruction=INSTRUCTION)
    assert run_expecting(task, "rejected", method="adv-icl", params={})["evidence"] is None
    backend.answer = build_classifier(lambda n: n % 3 == 0, lambda n: n % 3)
    task.upload(tickets(200))
    run = run_expecting(task, "rejected")
    assert ("class “billing”" in run["reason"], bool(run["evidence"])) == (True, True), run


def create_failed(task, backend):
    task.teach(tickets(40))
    backend.answer = lambda body: refusal(400, f"cannot parse {BACKEND_ERROR_MARKER}")
    assert BACKEND_ERROR_MARKER in run_expecting(task, "failed")["reason"]


def create_cancelled(task, backend):
    task.teach(tickets(40))
    backend.answer = lambda body: asyncio.sleep(0.5, learner(body))
    run = task.start_run()
    eventually(lambda: backend.replays)
    task.api.delete(f"{task.path}/runs/{run['id']}").raise_for_status()


def create_awaiting_labels(task, backend):
    backend.answer = build_classifier(lambda n: n % 4, lambda n: True)
    send_corrections(task, tickets(120))
    send_traffic(task, tickets(150, start=120))
    send_requested_labels(task, run_expecting(task, "proposed")["requested_labels"][:3])


def create_live_trial(task, backend):
    backend.answer = build_classifier(lambda n: n % 2, lambda n: True)
    send_scores(task, tickets(80))
    assert run_expecting(task, "proposed")["awaits"] == "trial"
    task.change(trial_share=0.5)
    send_scores(task, tickets(20, start=100))


def create_finished_trial(task, backend):
    create_live_trial(task, backend)
    send_scores(task, tickets(110, start=120))
    eventually(lambda: task.listed("runs")[0]["status"] == "promoted")


def create_holdout(task, backend):
    backend.answer = build_classifier(lambda n: n % 2, lambda n: True)
    task.activate()
    task.change(holdout_share=0.5)
    send_scores(task, tickets(70))
    assert "gain" in task.state()["live_gain"]


def create_rolled_back(task, backend):
    task.teach(tickets(40))
    run_expecting(task, "promoted")
    backend.answer = build_classifier(lambda n: True, lambda n: False)
    task.teach(tickets(20, start=40))
    assert run_expecting(task, "promoted")["challenges"] == 1


def create_open_challenge(task, backend):
    backend.answer = build_classifier(lambda n: n % 4 == 0, lambda n: n % 4)
    task.teach(tickets(120))
    run_expecting(task, "promoted")
    task.wait_for_version(1, text="secret1")
    send_corrections(task, tickets(120, start=120))
    assert run_expecting(task, "proposed")["challenges"] == 1


def create_refuted_challenge(task, backend):
    create_open_challenge(task, backend)
    send_requested_labels(task, task.listed("runs")[0]["requested_labels"])
    eventually(lambda: task.listed("runs")[0]["status"] == "rejected")


def create_misfits(task, backend):
    task.teach(tickets(60))
    rows = [
        row | {"output": ("invoices", "refunds")[n % 2]} if row["output"] == "billing" else row
        for n, row in enumerate(tickets(30, start=60))
    ]
    task.teach(rows, system="Route the ticket to invoices, refunds, shipping or returns.")
    task.run()
    assert task.state()["misfits"]


def create_completions(task, backend):
    """Store each type of completion, example and audit entry that no other scenario does."""
    completion_id = task.ask(SPECIAL_TEXT, user="alice").parse().id
    task.feedback(completion_id=completion_id, output=SPECIAL_TEXT).raise_for_status()
    completion_id = task.ask("a scored request", safety_identifier="bob").parse().id
    task.feedback(completion_id=completion_id, score=0.25).raise_for_status()
    task.ask("a referenced request", extra_headers={"x-reference-id": "order-4711"})
    task.ask("another reference", metadata={"reference_id": SPECIAL_TEXT})
    list(task.ask("a streamed request", stream=True).parse())
    history = [*messages("hello"), {"role": "assistant", "content": "Yes?"}, user("a follow-up")]
    task.teach([{"input": "", "output": "returns"}], messages=history)
    task.ask(messages=[user([{"type": "image_url", "image_url": {"url": "data:,"}}])])
    response = task.sdk.responses.create(model="small", instructions=INSTRUCTION, input="labelled")
    task.feedback(completion_id=response.id, output="shipping").raise_for_status()
    task.sdk.responses.create(model="small", instructions=INSTRUCTION, input="via Responses")
    message = {"role": "assistant", "content": SPECIAL_TEXT}
    backend.answer = lambda body: JSONResponse(completion(message, finish_reason="length"))
    task.ask("a truncated response")
    backend.answer = lambda body: refusal(500, "out of memory")
    body = {"model": "small", "messages": messages("a failed request")}
    task.api.post(f"/tasks/{task.name}/v1/chat/completions", json=body)

    task.upload([{"input": "a private upload", "output": "billing", "references": ["invoices"]}])
    task.upload([{"input": "a shareable upload", "output": {"team": "returns"}}], shareable=True)
    conversation = [*messages("an upload"), {"role": "assistant", "content": "billing"}]
    task.upload([{"messages": conversation}, {"input": "an erased upload", "output": "billing"}])
    *_, edited, erased = (f"{task.path}/examples/{row['id']}" for row in task.listed("examples"))
    task.api.patch(edited, json={"output": "shipping"}).raise_for_status()
    task.api.delete(erased).raise_for_status()


def create_deleted(task, backend):
    task.change()
    task.api.delete(task.path).raise_for_status()


def create_interrupted(task, backend):
    """Leave a run in progress. It occupies the worker until the server stops."""
    task.teach(tickets(40))
    call_numbers = itertools.count()
    backend.answer = lambda body: asyncio.sleep(600 * (next(call_numbers) > 10), learner(body))
    task.start_run()
    eventually(lambda: task.listed("runs")[0]["spent"].get("calls", 0) > 10)


def create_queued(task, backend):
    task.change(instruction=INSTRUCTION)
    task.upload(tickets(40))
    task.start_run()


SCENARIOS = (
    create_fixed_turns,
    create_fixed_inline,
    create_fixed_instruction,
    create_tool_calls,
    create_templated,
    create_retrieval_classes,
    create_retrieval_and_fixed,
    create_retrieval_text,
    create_hand_written,
    create_settings,
    create_manual_promotion,
    create_withdrawn,
    create_rejected,
    create_failed,
    create_cancelled,
    create_awaiting_labels,
    create_live_trial,
    create_finished_trial,
    create_holdout,
    create_rolled_back,
    create_open_challenge,
    create_refuted_challenge,
    create_misfits,
    create_completions,
    create_deleted,
    # These two must be last, in this order.
    create_interrupted,
    create_queued,
)


def run_scenarios(server, backend):
    for scenario in SCENARIOS:
        task_id = scenario.__name__.removeprefix("create_").replace("_", "-")
        print(task_id, flush=True)
        backend.reset()
        scenario(Task(server, task_id), backend)
