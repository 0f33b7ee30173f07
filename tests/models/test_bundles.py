import hashlib
import json

import pytest

from tests.support.documentation import read_code_blocks, run_shell_block
from tests.support.evaluations import run_evaluation
from tests.support.fake_backend import INSTRUCTION, TEAMS
from tests.support.responders import follow_hint, make_rule_based_responder
from tests.support.server import (
    QUICK_AUTO_METHOD,
    Server,
    Task,
    get_error_message,
    make_product_rows,
    make_tickets,
)


def export_bundle(task, number=1):
    return task.api.get(f"{task.path}/versions/{number}/bundle").raise_for_status().content


def import_bundle(task, content):
    return task.api.post(f"{task.path}/bundles", content=content, params={"activate": True})


def build_bundle(task, *components, **fields):
    """Return a bundle of `components` with a valid checksum."""
    task.create_version(activate=False)
    bundle = json.loads(export_bundle(task)) | fields
    if components:
        bundle["block"]["components"] = list(components)
    del bundle["checksum"]
    content = json.dumps(json.loads(json.dumps(bundle), parse_int=float), sort_keys=True)
    return json.dumps(
        bundle | {"checksum": f"sha256:{hashlib.sha256(content.encode()).hexdigest()}"}
    )


def make_retrieval(rows, count=2, **fields):
    demonstrations = [row | {"source": "example"} for row in rows]
    corpus = {"demonstrations": demonstrations, "user_pattern": ["", ""], "has_classes": True}
    data = {"corpus": corpus | fields, "count": count, "output_weight": 100}
    return {"type": "retrieval", "source_example_ids": [], "data": data}


def make_predictor(weights):
    fit = {"weights": weights, "names": [], "embedding_model": "", "user_pattern": ["", ""]}
    fit |= {"example_ids": [], "name_example_ids": []}
    data = {"output_type": "class", "fit": fit, "max_output_characters": 100}
    return {"type": "predictor", "source_example_ids": [], "data": data}


def test_predictor_moves_from_sqlite_to_postgresql_and_sends_the_same_bytes(
    task, replicas, postgres, tmp_path
):
    for replica in replicas:
        replica.respond = follow_hint
    task.update_settings(instruction=INSTRUCTION, model="small")
    task.upload_examples(make_product_rows(96))
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"
    task.wait_for_version(1)
    flags = "--no-worker", "--backend", replicas[0].url
    with Server(tmp_path, *flags, database_url=postgres.create_database()) as production:
        (commands,) = read_code_blocks("docs/bundles.md", "sh")
        urls = {"STAGING": str(task.api.base_url), "PRODUCTION": production.url}
        run_shell_block(commands, task, tmp_path, **urls)
        copy = Task(production, task.name)

        def get_sent_bodies(sender):
            for replica in replicas:
                replica.requests.clear()
            for row in make_product_rows(12):
                sender.send_chat(row["input"].replace("secret", "new"))
            return [call.raw_body for replica in replicas for call in replica.chat_requests]

        bodies = get_sent_bodies(task)
        assert get_sent_bodies(copy) == bodies
        assert all(b"Suggested answer" in body for body in bodies)
        for other_request in ({"model": "other"}, {"system": "Translate it."}):
            assert copy.send_chat(**other_request).headers["x-shotcaller-version"] == "none"
        (version,) = copy.list_items("versions")
        assert (version["proven"], version["imported_from"]["task"]) == (True, task.name)
        content = (tmp_path / f"{task.name}.json").read_bytes()
        assert content == export_bundle(task) == export_bundle(copy)
    assert b"secret" not in content
    assert json.loads(content)["contains_shared_text"] is False


def test_imported_version_says_that_it_quotes_and_is_checked_on_local_labels(
    task, routing_server, replicas
):
    task.update_settings(instruction=INSTRUCTION, model="small")
    task.upload_examples(make_tickets(60), shareable=True)
    run = task.run_to_completion(**QUICK_AUTO_METHOD)
    assert run["version"] == 1, run["reason"]
    content = export_bundle(task)
    assert json.loads(content)["contains_shared_text"] is True

    copy = Task(routing_server, f"{task.name}-copy")
    import_bundle(copy, content).raise_for_status()
    for replica in replicas:
        replica.respond = make_rule_based_responder(lambda number: True, lambda number: False)
    copy.upload_examples(make_tickets(60, start=300))
    assert copy.run_to_completion()["rolled_back"]
    assert copy.get_state()["active_version"] is None


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: text.replace(TEAMS[0], TEAMS[1]), "checksum"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "newer"),
        (lambda text: "[]", "not a bundle"),
    ],
)
def test_damaged_or_newer_bundle_is_refused(task, damage, cause):
    task.create_version()
    text = export_bundle(task).decode()
    assert cause in get_error_message(import_bundle(task, damage(text)), 400)
    assert len(task.list_items("versions")) == 1


def test_reformatted_bundle_is_accepted(task):
    task.create_version()
    text = json.dumps(json.loads(export_bundle(task)), sort_keys=True, indent="\t")
    content = ("\ufeff" + text.replace("\n", "\r\n")).encode()
    assert import_bundle(task, content).json()["number"] == 2


@pytest.mark.parametrize(
    ("components", "fields", "cause"),
    [
        ([make_predictor("AAAA")], {}, "predictor failed"),
        ([make_retrieval([])], {}, "at least one demonstration"),
        ([make_retrieval(make_tickets(3), count=0)], {}, "positive `count`"),
        ([make_retrieval(make_tickets(3), embeddings="AAAAAA==")], {}, "Retrieval failed"),
        ([make_retrieval(make_tickets(3), embedding_model="/no/such/model")], {}, "server lacks"),
        ([make_retrieval(make_tickets(3))] * 2, {}, "two components"),
        ([], {"template": {"system": [], "template": [], "fields": {}}}, "`template` is empty"),
        ([], {"method": "a\0b"}, "method"),
    ],
)
def test_unusable_bundle_with_a_valid_checksum_is_refused(task, components, fields, cause):
    response = import_bundle(task, build_bundle(task, *components, **fields))
    assert cause in get_error_message(response, 400)
    assert len(task.list_items("versions")) == 1


def test_imported_corpus_is_not_scored_on_its_own_rows(task):
    task.update_settings(instruction=INSTRUCTION, model="small")
    import_bundle(task, build_bundle(task, make_retrieval(make_tickets(20)))).raise_for_status()
    (result,) = run_evaluation(task, make_tickets(30))["results"]
    assert (result["count"], result["skipped"]) == (10, 20)
    assert json.loads(export_bundle(task, 2))["contains_shared_text"] is True


def test_erasing_the_only_local_request_leaves_an_imported_version(task):
    template = {"system": [INSTRUCTION], "template": ["", ""], "fields": {}}
    import_bundle(task, build_bundle(task, template=template, model="small")).raise_for_status()
    task.send_labelled_requests(make_tickets(1), user="cy")
    task.api.delete("/v1/users/cy").raise_for_status()
    assert task.send_chat().headers["x-shotcaller-version"] == "2"


def test_schema_of_one_end_user_is_not_exported(task):
    task.update_settings(instruction=INSTRUCTION)
    choices = {"structured_outputs": {"choice": [*TEAMS, "account of dee"]}}
    task.send_labelled_requests(make_tickets(60), user="dee", extra_body=choices)
    run = task.run_to_completion()
    assert run["version"] == 1, run["reason"]
    assert "response schema" in get_error_message(
        task.api.get(f"{task.path}/versions/1/bundle"), 409
    )


def test_imported_predictor_is_not_understated_by_a_refit_on_few_of_its_labels(
    task, routing_server, replicas
):
    for replica in replicas:
        replica.respond = follow_hint
    task.update_settings(instruction=INSTRUCTION, model="small")
    task.upload_examples(make_product_rows(192))
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["version"] == 1
    copy = Task(routing_server, f"{task.name}-copy")
    import_bundle(copy, export_bundle(task)).raise_for_status()
    copy.update_settings(model="small")
    copy.upload_examples(make_product_rows(40))
    run = copy.run_to_completion(**QUICK_AUTO_METHOD)
    assert (run["status"], "add others" in run["reason"]) == ("rejected", True), run["reason"]
