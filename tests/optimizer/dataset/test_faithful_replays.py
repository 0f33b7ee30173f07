"""A replay has all that the application's requests have, or its example is left out."""

import pytest
from starlette.responses import JSONResponse

from tests.support.fake_backend import INSTRUCTION, TEAMS, answer_from_examples, make_completion
from tests.support.server import PRODUCTS, make_messages, make_tickets, make_user_message

PREFILL = {"role": "assistant", "content": "Team:"}


def test_upload_is_replayed_with_the_prefill_of_the_traffic(task, backend):
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    for row in make_tickets(22, start=100):
        task.send_chat(messages=[*make_messages(row["input"]), PREFILL], extra_body=flags)
    task.wait_for_completions(22)
    assert "warnings" not in task.upload_examples(make_tickets(30)).json()
    task.run_to_completion()
    bodies = [recorded.body for recorded in backend.evaluation_requests]
    assert bodies
    assert all(
        body["messages"][-1] == PREFILL and body["continue_final_message"] for body in bodies
    )


def make_passage(number):
    return " ".join(f"{PRODUCTS[(number * step) % 24]}{number}" for step in range(1, 12))


@pytest.mark.parametrize(
    "build_messages",
    [
        lambda text, passage: make_messages(text, f"{INSTRUCTION}\nPassages:\n{passage}"),
        lambda text, passage: make_messages(f"Passages:\n{passage}\nQuestion: {text} {passage}"),
        lambda text, passage: [*make_messages(passage), make_user_message(text)],
    ],
    ids=["system", "user", "earlier"],
)
def test_upload_without_passages_is_left_out_with_the_reason(task, backend, build_messages):
    for number, row in enumerate(make_tickets(22, start=100)):
        task.send_chat(messages=build_messages(row["input"], make_passage(number)))
    task.wait_for_completions(22)
    (warning,) = task.upload_examples(make_tickets(30)).json()["warnings"]
    assert "No run will use 30 rows" in warning
    assert "passages" in warning
    assert any("30 examples are unused" in note for note in task.run_to_completion()["notes"])
    assert not backend.evaluation_requests


def test_changed_choices_are_another_request_template(task):
    def build_choice_constraint(choices):
        return {"extra_body": {"structured_outputs": {"choice": choices}}}

    task.send_labelled_requests(make_tickets(40), **build_choice_constraint(TEAMS))
    assert task.run_to_completion()["status"] == "promoted"
    task.wait_for_version(1, **build_choice_constraint(TEAMS))
    assert (
        task.send_chat(**build_choice_constraint(["yes", "no"])).headers["x-shotcaller-reason"]
        == "other-frame"
    )


def test_thinking_part_is_not_media(task):
    task.create_version()
    parts = [{"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": "Hello."}]
    messages = [
        *make_messages("hi"),
        {"role": "assistant", "content": parts},
        make_user_message("help"),
    ]
    response = task.send_chat(messages=messages)
    assert response.headers["x-shotcaller-version"] == "1"
    feedback = task.send_feedback(completion_id=response.parse().id, output="billing").json()
    assert (feedback["example"], "warnings" in feedback) == ("added", False)


@pytest.mark.parametrize("finish_reason", ["repetition", "content_filter"])
def test_approved_output_that_was_cut_off_is_no_example(task, backend, finish_reason):
    completion = make_completion({"content": "bil"}, finish_reason=finish_reason)
    backend.respond = lambda _: JSONResponse(completion)
    feedback = task.send_feedback(completion_id=task.send_chat().parse().id, score=1).json()
    assert feedback["example"] == "none"
    assert "No run can use" in feedback["warnings"][0]


def test_feedback_on_media_says_that_no_run_can_use_it(task):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    completion = task.send_chat(messages=[make_user_message([image])]).parse()
    assert (
        "media" in task.send_feedback(completion_id=completion.id, output="a").json()["warnings"][0]
    )


def test_run_reports_classes_and_confusions_until_their_example_is_erased(labelled_task, backend):
    task = labelled_task
    backend.respond = lambda body: (
        "billing" if (output := answer_from_examples(body)) == "returns" else output
    )
    run = task.run_to_completion()
    classes = {group["name"]: group for group in run["breakdown"]["classes"]}
    assert {name: group["score"] for name, group in classes.items()} == {
        "billing": 1,
        "shipping": 1,
        "returns": 0,
    }
    confusion = {"expected": "returns", "actual": "billing", "count": classes["returns"]["count"]}
    assert run["breakdown"]["confusions"] == [confusion]
    assert run["evidence"]["fully_correct"] == pytest.approx(run["evidence"]["score"])
    assert (
        "Commonest confusions" in task.api.get(f"/console/tasks/{task.name}/runs/{run['id']}").text
    )

    task.api.delete(f"{task.path}/examples/{classes['returns']['example_id']}").raise_for_status()
    assert "returns" not in str(task.list_items("runs")[0]["breakdown"])
