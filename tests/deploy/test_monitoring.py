import json
import math
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from deploy.make_dashboards import render_dashboards
from tests.support.paths import REPOSITORY_ROOT
from tests.support.ports import allocate_port
from tests.support.server import Server, Task, make_tickets, wait_until

PROMETHEUS_DIRECTORY = REPOSITORY_ROOT / "deploy" / "prometheus"
requires_prometheus = pytest.mark.skipif(
    not shutil.which("promtool"), reason="Prometheus is not installed"
)


def test_dashboards_match_generator_output():
    assert {file: file.read_text() for file in render_dashboards()} == render_dashboards()


def test_every_documented_metric_is_on_a_dashboard():
    reference = (REPOSITORY_ROOT / "docs" / "reference.md").read_text()
    names = re.findall(r"^\| `(shotcaller_\w+)`", reference, re.MULTILINE)
    dashboards = "".join(render_dashboards().values())
    assert names
    assert [name for name in names if name not in dashboards] == []


@requires_prometheus
def test_alert_rules_pass_promtool_tests():
    subprocess.run(
        ["promtool", "test", "rules", "rules_test.yaml"], cwd=PROMETHEUS_DIRECTORY, check=True
    )


@contextmanager
def run_prometheus(directory, server):
    """Run Prometheus and yield a function that returns whether a query has a finite value."""
    config, address = (
        (PROMETHEUS_DIRECTORY / "prometheus.yaml").read_text(),
        f"127.0.0.1:{allocate_port()}",
    )
    for original, replacement in {
        "15s": "1s",
        "shotcaller:8400": f"127.0.0.1:{server.port}",
        "/run/secrets/metrics_key": str(directory / "key"),
        "rules.yaml": str(PROMETHEUS_DIRECTORY / "rules.yaml"),
    }.items():
        config = config.replace(original, replacement)
    (directory / "prometheus.yml").write_text(config)
    (directory / "key").write_text("scraper")
    flags = (
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    )

    def has_value(query):
        query = query.replace("$task", "watched").replace("$__rate_interval", "1m")
        with suppress(httpx.TransportError, json.JSONDecodeError):
            response = httpx.get(
                f"http://{address}/api/v1/query", params={"query": query}, trust_env=False
            )
            return any(
                math.isfinite(float(series["value"][1]))
                for series in response.json()["data"]["result"]
            )

    with subprocess.Popen(
        ["prometheus", *flags], cwd=directory, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield has_value
        finally:
            process.kill()


@requires_prometheus
def test_every_panel_annotation_and_alert_has_data(tmp_path, backend):
    dashboards = [json.loads(text) for text in render_dashboards().values()]
    queries = [
        target["expr"]
        for dashboard in dashboards
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    queries += [
        annotation["expr"]
        for dashboard in dashboards
        for annotation in dashboard["annotations"].get("list", [])
    ]
    metric_names = set(
        re.findall(r"shotcaller_\w+", (PROMETHEUS_DIRECTORY / "rules.yaml").read_text())
    )
    keys = {"auth__admin_key": "boss", "auth__metrics_key": "scraper"}
    with (
        Server(tmp_path, "--backend", backend.url, **keys) as server,
        run_prometheus(tmp_path, server) as has_value,
    ):
        server.api.headers["authorization"] = "Bearer boss"
        task = Task(server, "watched")
        task.sdk.api_key = "boss"
        task.send_labelled_requests(make_tickets(40))
        wait_until(lambda: has_value('shotcaller_examples{task="watched"}'))
        assert task.run_to_completion()["status"] == "promoted"

        def has_value_under_traffic(query):
            list(task.send_chat(stream=True).parse())
            task.send_labelled_requests(make_tickets(1))
            return has_value(query)

        for query in (*queries, *metric_names):
            wait_until(lambda query=query: has_value_under_traffic(query))
