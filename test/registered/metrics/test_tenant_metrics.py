"""The tenants' series, and the settings for tenants, explanations and hints."""

import json
import re
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.exporting import exporting, read, samples
from support.in_process.scheduler import follow_up, serving, text
from support.in_process.traffic import traffic
from unified_cache.metrics.tenants import FIRST_COMERS, REQUESTS_OF_A_REGULAR
from unified_cache.replay.host import host_tier
from unified_cache.settings import StartupError, read_tenant_names

register_cpu_ci(est_time=5, suite="unit")

NAMES, KEY = "UNIFIED_CACHE_TENANT_NAMES", "UNIFIED_CACHE_TENANT_KEY"
HITS, MISSES = "unified_cache_tenant_hit_tokens_total", "unified_cache_tenant_miss_tokens_total"
BYTES = "unified_cache_tenant_resident_bytes"


def labels():
    return {sample.labels["tenant"] for sample in samples() if "tenant" in sample.labels}


@pytest.fixture
def names(tmp_path, monkeypatch):
    def write(content):
        (tmp_path / "names.json").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        monkeypatch.setenv(NAMES, str(tmp_path / "names.json"))

    return write


def test_each_tenant_has_its_hits_misses_and_bytes(names):
    names(json.dumps({'a "team"\\': ["secret-1", "secret-2"], "unused": "secret-3"}))
    with exporting(None, page=16, server_args=host_tier("write_through", 2)) as server:
        server.engine.cache.monitor.metrics.tenants.slot_bytes = 10, 1000, 3
        server.serve(text(100))  # before there is any tenant
        for fields in (
            {"cache_salt": "secret-1"},
            {"extra_key": "secret-2"},
            {"cache_salt": "secret-4"},
        ):
            server.serve(follow_up(server.serve(text(100), **fields), 1), **fields)
        server.publish()
        (hashed,) = labels() - {"none", 'a "team"\\'}
        assert re.fullmatch("[0-9a-f]{12}", hashed)
        assert "secret" not in str(samples())
        for tenant, points, hits in ("none", 1, 0), ('a "team"\\', 2, 128), (hashed, 1, 64):
            assert read(HITS, tenant=tenant) == hits
            assert read(MISSES, tenant=tenant, reason="never_seen") == 99 * points
            for tier in "device", "host":
                sizes = [
                    read(BYTES, tenant=tenant, tier=tier, pool=p) for p in ("kv", "state", "window")
                ]
                assert sizes == [points * 64 * 10, points * 1000, points * 32 * 3]
        server.flush()
        server.publish()
        assert (read(BYTES), read(HITS)) == (0, 192)


def test_a_label_depends_on_the_key():
    found = []
    for key in "one", "one", "two":
        with exporting(environment={KEY: key}) as server:
            server.serve(text(9), cache_salt="salt \ud800")
            found.append(labels())
    assert found[0] == found[1] != found[2]


def test_tenants_that_come_once_are_summed_and_leave_labels_for_a_regular():
    with exporting(None, traffic, shape="full") as server:
        server.engine.cache.monitor.metrics.tenants.slot_bytes = 1, 0
        for number in range(FIRST_COMERS + 10):
            server.serve(text(65), cache_salt=str(number))
        server.publish()
        assert len(labels()) == FIRST_COMERS + 1
        assert (read(MISSES, tenant="other"), read(BYTES, tenant="other")) == (650, 640)
        for _ in range(REQUESTS_OF_A_REGULAR):
            server.serve(text(65), cache_salt="regular")
        server.publish()
        assert len(labels()) == FIRST_COMERS + 2
        assert read(MISSES) == read("unified_cache_miss_tokens_total")
        assert read(BYTES) == server.engine.used().full


def test_an_operators_label_of_the_same_name_gives_way():
    with exporting(server_args={"extra_metric_labels": {"tenant": "x", "zone": "y"}}) as server:
        server.serve(text(9))
        assert read(MISSES, tenant="none", zone="y") == 9


@pytest.mark.parametrize(
    ("variable", "values"),
    [
        ("UNIFIED_CACHE_EXPLAIN", ["2", "please"]),
        ("UNIFIED_CACHE_PRIORITY", ["2", "high"]),
        ("UNIFIED_CACHE_TENANT_SHARE", ["0", "50", "50%", "0,5", "nan"]),
        ("UNIFIED_CACHE_RETAIN_SHARE", ["-0.1", "1.5", "half"]),
        ("UNIFIED_CACHE_RETAIN_MAX_SECONDS", ["0", "inf", "1h"]),
        ("UNIFIED_CACHE_ALLOW_RUST_SERVER", ["2"]),
        ("SGLANG_RUST_SERVER", ["1"]),  # it drops salts
        (NAMES, ["/no/such/file", "/", '{"name": "secret"}']),
    ],
)
def test_a_bad_setting_stops_start_up(variable, values):
    for value in values:
        with (
            pytest.raises(StartupError, match=variable) as error,
            serving(policy=None, environment={variable: value}),
        ):
            pass
        assert "secret" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_as_editors_save_them(names, encoding):
    names('{\r\n "équipe": "x",\r\n "b": ["y"],\r\n "équipe": "z"\r\n}\r\n'.encode(encoding))
    assert read_tenant_names() == {"x": "équipe", "y": "b", "z": "équipe"}


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("", "not JSON"),
        ('{"a": "secret",}', "line 1 column"),
        ("[" * 100_000, "not JSON"),
        ('{"é": "secret"}'.encode("cp1252"), "not UTF-8"),
        ('["secret"]', "must be an object"),
        ('{"a": 1234}', "entry 1 needs a salt"),
        ('{"a": {"salt": "secret"}}', "entry 1 needs a salt"),
        ('{"a": []}', "entry 1 needs a salt"),
        ('{"secret\\n": "a"}', "entry 1 needs a name"),
        ('{"other": "secret"}', "reserved"),
        ('{"a": "secret", "b": "secret"}', "entry 2 has a salt that has another name"),
        (json.dumps({f"n{n}": f"s{n}" for n in range(257)}), "more than 256"),
        (" " * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_of_names_is_refused_without_showing_a_salt(names, content, fault):
    names(content)
    with pytest.raises(StartupError, match=fault) as error:
        read_tenant_names()
    assert "secret" not in str(error.value)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
