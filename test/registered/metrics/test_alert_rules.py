"""`promtool` plays each alert of monitoring/alerts.yml, where it must fire and where not."""

import subprocess
import sys

import pytest
import yaml
from sglang.test.ci.ci_register import register_cpu_ci

from support.servers.prometheus import ALERTS, RULES, program

register_cpu_ci(est_time=10, suite="nightly")

HOUR = 60


def counter(name, *per_second, **labels):
    """It rises at each rate for an hour."""
    total, values = 0, []
    for rate in per_second:
        values += [total := total + 60 * rate for _ in range(HOUR)]
    return series(name, " ".join(map(str, [0, *values])), **labels)


def series(name, values, **labels):
    pairs = ",".join(f'{label}="{value}"' for label, value in {"instance": "a", **labels}.items())
    return {"series": f"sglang:unified_cache_{name}{{{pairs}}}", "values": values}


def prompts(hits, evicted, new):
    return [
        counter("hit_tokens_total", *hits),
        counter("miss_tokens_total", *evicted, reason="state_evicted"),
        counter("miss_tokens_total", *new, reason="never_seen"),
    ]


def tenant(name, evicted, resident):
    return [
        counter("tenant_hit_tokens_total", 100, 100, tenant=name),
        counter("tenant_miss_tokens_total", evicted, evicted, tenant=name, reason="kv_evicted"),
        series("tenant_resident_bytes", f"{resident}+0x{2 * HOUR}", tenant=name, tier="device"),
    ]


def hints(**rates):
    return [counter("hints_total", rate, rate, outcome=name) for name, rate in rates.items()]


def errors(kind, *rates):
    return [counter("storage_errors_total", *rates, kind=kind)]


# For each alert: the series that fire it, its labels and summary, and series that must not.
CASES = {
    "UnifiedCachePoolTooSmall": (
        prompts([500, 500], [300, 300], [200, 200]),
        {"reason": "state_evicted"},
        "30% of prompt tokens miss as state_evicted",
        [prompts([500, 500], [100, 100], [900, 900]), prompts([5, 5], [3, 3], [2, 2])],
    ),
    "UnifiedCacheHitRateFell": (
        prompts([800, 100], [0, 0], [200, 900]),
        {},
        "The hit rate is 10%, under half of its usual level",
        [prompts([800, 600], [0, 0], [200, 400]), prompts([800, 0], [0, 0], [200, 0])],
    ),
    "UnifiedCacheTenantCrowdedOut": (
        tenant("small", 100, 10) + tenant("bulk", 100, 90),
        {"tenant": "small"},
        "small loses 50% of its prompt tokens to eviction",
        [tenant("x", 100, 40) + tenant("y", 100, 60), tenant("x", 1, 10) + tenant("y", 0, 90)],
    ),
    "UnifiedCacheHintsIgnored": (
        hints(retained=1, refused=1, unknown=50),
        {"outcome": "refused"},
        "50% of hints are refused",
        [
            hints(retained=9, refused=1, unknown=50),
            hints(retained=0, refused=0),
            hints(checkpoint=9, malformed=1),
        ],
    ),
    "UnifiedCacheStorageFailing": (
        errors("timeout", 0, 2),
        {"kind": "timeout"},
        "Storage errors of kind timeout: 2 a second",
        [errors("timeout", 2, 0), errors("failed", 0.01, 0.01)],
    ),
    "UnifiedCacheStorageDamaged": (
        errors("damaged", 0, 0.01),
        {},
        "The store has returned damaged objects",
        [errors("damaged", 0.01, 0), errors("failed", 1, 1)],
    ),
}


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_rules_are_well_formed():
    assert f"{len(RULES)} rules found" in promtool("check", "rules", ALERTS)


@pytest.mark.parametrize("rule", [r for r in RULES if "alert" in r], ids=lambda r: r["alert"])
def test_an_alert_fires_only_when_it_should(rule, tmp_path):
    firing, labels, summary, quiet = CASES[rule["alert"]]
    alert = {
        "exp_labels": {"instance": "a", **rule["labels"], **labels},
        "exp_annotations": rule["annotations"] | {"summary": summary},
    }
    check = {"eval_time": "110m", "alertname": rule["alert"]}
    tests = [
        {"interval": "1m", "input_series": given, "alert_rule_test": [check | {"exp_alerts": due}]}
        for given, due in [(firing, [alert]), *((each, []) for each in quiet)]
    ]
    (tmp_path / "test.yml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests})
    )
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yml")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
