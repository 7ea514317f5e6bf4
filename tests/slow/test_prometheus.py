"""Debian's `prometheus` scrapes the daemon on loopback, with the alert rules as they are shipped."""

import contextlib
import json
import shutil
import subprocess

import pytest

from tests.support import REPOSITORY, wait_until, write
from tests.support.jobs import hog, selecting, unique_name
from tests.support.node import always, fetch, free_port

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's prometheus package")
ALERTS = REPOSITORY / "config/alerts.yml"


def promtool(*arguments, **options):
    checked = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_prometheus_scrapes_the_daemon_and_fires_shipped_alerts(devwatch, start, tmp_path, bystander):
    ours, theirs, name = free_port(), free_port(), unique_name()
    top = f"[metrics]\nlisten = {ours}\n{selecting(name)}"
    daemon = devwatch("run", "--config", path := write(tmp_path / "watch.toml", top))
    daemon.wait_for("metrics_listening")
    start(*hog(name=name))
    daemon.wait_for("job_started")
    promtool("check", "metrics", input=fetch(ours))
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "devwatch", "static_configs": [{"targets": [f"127.0.0.1:{ours}"]}]}],
    }
    file = write(tmp_path / "prometheus.yml", json.dumps(settings))
    start(
        "prometheus",
        f"--config.file={file}",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{theirs}",
    )

    def query(expression):
        with contextlib.suppress(OSError):
            return json.loads(fetch(theirs, f"/api/v1/query?query={expression}"))["data"]["result"]

    def firing():
        return {series["metric"]["alertname"] for series in query("ALERTS{alertstate='firing'}") or ()}

    wait_until(lambda: query("devwatch_pool_free_bytes{source='host'}"), "the first scrape")
    assert firing() == set()
    always(tmp_path, '[{ do = "command", argv = ["false"] }]', top=top)
    wait_until(lambda: firing() == {"DevwatchActionFailed"}, firing)
    write(path, "interval =")
    wait_until(lambda: "DevwatchConfigRejected" in firing(), firing)


HOST, GPU = 'source="host",pool="host"', 'source="cuda:0",pool="GPU-1"'


def pool(labels, free):
    return {
        f"devwatch_pool_free_bytes{{{labels}}}": f"{free}+0x20",
        f"devwatch_pool_size_bytes{{{labels}}}": "100+0x20",
    }


@pytest.mark.parametrize(
    ("alert", "series"),
    [
        (None, pool(GPU, 1) | pool(HOST, 90) | {f"devwatch_pool_time_left_seconds{{{HOST}}}": "60+0x20"}),
        ("DevwatchPoolRunningOut", pool(GPU, 10) | {f"devwatch_pool_time_left_seconds{{{GPU}}}": "60+0x20"}),
        ("DevwatchMemoryLow", pool(HOST, 1)),
        ("DevwatchJobEnded", {'devwatch_actions_total{action="stop",outcome="done"}': "0+0x10 1+0x10"}),
        ("DevwatchDown", {'up{job="devwatch"}': "0+0x20"}),
        ("DevwatchSourceLost", {f"devwatch_source_up{{{GPU}}}": "0+0x20"}),
        (
            "DevwatchSamplingLate",
            {"devwatch_loop_lag_seconds_sum": "0+30x20", "devwatch_loop_lag_seconds_count": "0+60x20"},
        ),
    ],
)
def test_each_rule_fires_on_its_own_trouble_alone(alert, series, tmp_path):
    promtool("check", "rules", ALERTS)
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": expression, "eval_time": "15m", "exp_samples": expected}],
    }
    promtool(
        "test",
        "rules",
        write(tmp_path / "case.yml", json.dumps({"rule_files": [str(ALERTS)], "tests": [case]})),
    )
