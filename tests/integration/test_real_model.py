import json
from importlib.resources import files

import pytest

from core.demonstration import Demonstration
from core.retrieval import embedding
from core.retrieval.corpus import RetrievalCorpus
from core.retrieval.index import RetrievalIndex
from core.settings import OptimizerSettings
from core.text.patterns import ANY_TEXT
from tests.support.server import Server, Task, get_child_pids, have_exited, wait_until

pytestmark = pytest.mark.model
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def test_scheduled_run_improves_accuracy_on_real_model(tmp_path):
    tickets = json.loads((files("shotcaller.demo") / "tickets.json").read_text())
    fields = {"model": MODEL, "system": tickets["instruction"], "temperature": 0, "max_tokens": 3}
    settings = {
        "optimizer__interval_seconds": 1,
        "optimizer__embedding_model": OptimizerSettings().embedding_model,
    }

    def measure_accuracy():
        completions = [task.send_chat(row["input"], **fields).parse() for row in tickets["fresh"]]
        outputs = [
            completion.choices[0].message.content.strip().lower() for completion in completions
        ]
        return sum(
            output == row["output"] for output, row in zip(outputs, tickets["fresh"], strict=True)
        ) / len(outputs)

    with Server(tmp_path, "--model", MODEL, **settings) as server:
        task = Task(server, "tickets")
        baseline_accuracy = measure_accuracy()
        task.send_labelled_requests(tickets["labelled"], **fields)
        run = task.wait_for_run(timeout_seconds=660)
        assert run["status"] == "promoted", run["reason"]
        task.wait_for_version(1, **fields)
        assert measure_accuracy() >= max(baseline_accuracy + 0.2, 0.8)
        child_pids = get_child_pids(server.process)
    wait_until(lambda: have_exited(child_pids))


def test_embedding_model_retrieves_example_without_lexical_overlap():
    model = OptimizerSettings().embedding_model
    demonstrations = tuple(
        Demonstration(text, text) for text in ("forgot password", "parcel missing", "refund")
    )
    embeddings = b"".join(
        embedding.load_encoder(model)(demonstration.input).tobytes()
        for demonstration in demonstrations
    )
    corpus = RetrievalCorpus(demonstrations, ANY_TEXT, False, model, embeddings)
    assert RetrievalIndex(corpus).search("my package never arrived", 1, 0) == (demonstrations[1],)
