import base64
import os
import shutil
import subprocess
import tomllib

import pytest
import yaml

from core.settings import load_settings
from tests.support.paths import REPOSITORY_ROOT
from tests.support.server import COMMAND, build_environment, wait_until

CHART_DIRECTORY = REPOSITORY_ROOT / "deploy" / "helm" / "shotcaller"
requires_helm = pytest.mark.skipif(not shutil.which("helm"), reason="Helm is not installed")


def render_chart(directory, values):
    """Return the chart's resources by (kind, name)."""
    (values_path := directory / "values.yaml").write_text(yaml.safe_dump(values))
    arguments = CHART_DIRECTORY, "--values", values_path
    subprocess.run(["helm", "lint", "--strict", *arguments], check=True)
    manifests = subprocess.check_output(["helm", "template", "shotcaller", *arguments])
    return {(m["kind"], m["metadata"]["name"]): m for m in yaml.safe_load_all(manifests) if m}


def get_pod_spec(resources, component):
    return resources["Deployment", f"shotcaller-{component}"]["spec"]["template"]["spec"]


def test_chart_has_the_version_of_the_package():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    chart = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart["appVersion"] == project["version"]


@requires_helm
def test_values_become_valid_settings_and_restricted_pods(tmp_path):
    values = {
        "settings": {"optimizer": {"budget_tokens": 5_000_000}, "server": {"root_path": "/a"}},
        "secret": {"data": {"SHOTCALLER_AUTH__METRICS_KEY": "canary"}},
        "serviceMonitor": {"enabled": True},
    }
    resources = render_chart(tmp_path, values)
    config_path = tmp_path / "config.toml"
    config_path.write_text(resources["ConfigMap", "shotcaller"]["data"]["config.toml"])
    settings = load_settings(config_path, {})
    assert (settings.optimizer.budget_tokens, settings.logging.format) == (5_000_000, "json")

    monitor = resources["ServiceMonitor", "shotcaller"]["spec"]
    credentials = monitor["endpoints"][0]["authorization"]["credentials"]
    secret = resources["Secret", credentials["name"]]
    assert base64.b64decode(secret["data"][credentials["key"]]) == b"canary"
    service = resources["Service", "shotcaller"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert "canary" not in yaml.safe_dump(resources["ConfigMap", "shotcaller"])
    for component in ("relay", "worker"):
        pod_spec = get_pod_spec(resources, component)
        assert pod_spec["securityContext"]["runAsNonRoot"]
        assert pod_spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


@requires_helm
def test_worker_passes_its_probe_and_exits_on_sigterm(tmp_path, backend):
    resources = render_chart(tmp_path, {"settings": {"backend": {"url": backend.url}}})
    assert ("Secret", "shotcaller") not in resources
    (tmp_path / "config.toml").write_text(
        resources["ConfigMap", "shotcaller"]["data"]["config.toml"]
    )
    (container,) = get_pod_spec(resources, "worker")["containers"]

    def relocate_paths(arguments):
        return [
            argument.replace("/tmp/", "./").replace("/etc/shotcaller/", "./")
            for argument in arguments
        ]

    def passes_probe():
        command = relocate_paths(container["livenessProbe"]["exec"]["command"])
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0

    assert not passes_probe()
    command = [*COMMAND, *relocate_paths(container["args"])]
    with subprocess.Popen(command, cwd=tmp_path, env=build_environment()) as worker:
        try:
            wait_until(passes_probe)
        finally:
            worker.terminate()
    assert worker.returncode == 0
    os.utime(tmp_path / "heartbeat", (0, 0))
    assert not passes_probe()
