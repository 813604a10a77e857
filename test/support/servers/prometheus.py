"""A real Prometheus on loopback, and the queries that the repository ships for it."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import yaml

from support.commands import ROOT
from support.servers.operations import call, eventually
from unified_cache.cpu.ports import free_port

ALERTS = ROOT / "monitoring" / "alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "monitoring" / "grafana-dashboard.json").read_text())


def program(name):
    assert shutil.which(name), f"{name} is missing. Install Debian's or conda-forge's prometheus."
    return name


class Prometheus:
    def __init__(self, url, instance):
        self._url = url
        self.variables = {"$instance": instance, "$stock": ".*", "$__rate_interval": "1h"}

    def get(self, path, **parameters):
        return call(str(httpx.URL(f"{self._url}/api/v1/{path}", params=parameters))).json()["data"]

    def query(self, expression):
        """Each series' labels and value. Grafana's variables have their defaults."""
        for name, value in self.variables.items():
            expression = expression.replace(name, value)
        found = self.get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]


@contextmanager
def scraping(folder, *urls):
    """The first server has our cache."""
    address = f"127.0.0.1:{free_port()}"
    target = {"targets": [url.removeprefix("http://") for url in urls]}
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "sglang", "static_configs": [target]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen([program("prometheus"), *flags], stderr=subprocess.DEVNULL) as process:
        try:
            prometheus = Prometheus(f"http://{address}", target["targets"][0])
            eventually(lambda: len(prometheus.query("up == 1")) == len(urls))
            yield prometheus
        finally:
            process.kill()
