"""docs/requests.md on one server of the hybrid model with all three tiers: its clients as they are
written, what it promises of explanations, and the dashboard over that server's /metrics.
"""

import json
import math
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT
from support.in_process.hints import action, envelope
from support.inputs.logs import save_tokenizer
from support.servers.kl import OUR_CACHE
from support.servers.operations import call, eventually, text
from support.servers.prometheus import DASHBOARD, RULES, scraping
from support.servers.stores import stored_bytes
from unified_cache.core.history.misses import REASONS
from unified_cache.cpu.exact import WIDTH, ExactModel
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

register_cpu_ci(est_time=240, suite="nightly")

PAGE = (ROOT / "docs" / "requests.md").read_text()
MODEL = ExactModel("SMF", window=128, vocab_size=259, mamba_chunk_size=64)
FLAGS = f"""
    --max-total-tokens 6144 --swa-full-tokens-ratio 0.5 --max-mamba-cache-size 36
    --page-size 16 --chunked-prefill-size 512 --mamba-radix-cache-strategy extra_buffer
    --enable-metrics --enable-cache-report {" ".join(OUR_CACHE)}
""".split()
TIERS = """
    --enable-hierarchical-cache --hicache-ratio 2 --hicache-storage-backend file
    --hicache-storage-prefetch-policy wait_complete
    --hicache-storage-backend-extra-config {"prefetch_threshold":256}
"""
SALT = "salt-of-the-search-team"


@contextmanager
def serving(folder, flags, **env):
    """With the page's own settings."""
    (folder / "tenants.json").write_text(re.search(r"echo '(.*)' > tenants.json", PAGE)[1])
    env |= dict(re.findall(r"(UNIFIED_CACHE_\w+)=(\S+)", " ".join(re.findall("export .*", PAGE))))
    env["UNIFIED_CACHE_TENANT_NAMES"] = str(folder / env["UNIFIED_CACHE_TENANT_NAMES"])
    with CpuServer(
        save_tokenizer(MODEL.save(folder / "model")), [*FLAGS, *flags], env=env
    ) as server:
        yield server


@pytest.fixture(scope="module")
def device_only(tmp_path_factory):
    retracts = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
    with serving(tmp_path_factory.mktemp("page"), [], **retracts) as server:
        yield server


@pytest.fixture
def server(device_only):
    Client(device_only.url).flush()
    return device_only


def body(prompt, output=1, **fields):
    sampling = {"temperature": 0, "max_new_tokens": output, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling | fields.pop("sampling", {}), **fields}


def series(server, name, by):
    families = text_string_to_metric_families(call(f"{server.url}/metrics").text)
    totals = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == f"sglang:unified_cache_{name}":
            totals[sample.labels.get(by, "hits")] += sample.value
    return totals


@contextmanager
def explaining(server):
    """Checks each explanation that it is shown, and at the end their sums against /metrics."""

    def counts(prefix):
        hits, misses = (
            series(server, f"{prefix}{n}_tokens_total", "reason") for n in ("hit", "miss")
        )
        return hits + misses

    def check(meta):
        why = meta["unified_cache"]
        assert why["hit_tokens"] == meta["cached_tokens"] == sum(why["hit_tokens_by_tier"].values())
        assert why["hit_tokens"] + sum(why["miss_tokens"].values()) == meta["prompt_tokens"]
        assert why["hit_tokens"] <= why["diverged_at"] <= meta["prompt_tokens"]
        whys.append(why)
        return why

    def ask(*args, **fields):
        return check(call(f"{server.url}/generate", body(*args, **fields)).json()["meta_info"])

    before, whys = counts(""), []
    yield SimpleNamespace(ask=ask, check=check, whys=whys)
    sums = sum((Counter(why["miss_tokens"], hits=why["hit_tokens"]) for why in whys), before)
    eventually(lambda: counts("") == counts("tenant_") == sums)


def reasons(why):
    return {reason: tokens for reason, tokens in why["miss_tokens"].items() if tokens}


def test_the_clients_run_as_written(server, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    before = series(server, "hints_total", "outcome")
    script = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
    exec(script.replace("http://127.0.0.1:30000", server.url), scope := {})
    manual, printed = len(scope["MANUAL"]), capsys.readouterr().out  # a token is a byte
    assert manual - 16 < scope["why"]["diverged_at"] <= manual + len("It is ")
    assert list(scope["last_chunk"].unified_cache["miss_tokens"]) == list(REASONS)
    assert scope["message"].usage.cache_read_input_tokens > manual - 64
    assert scope["meta"]["cached_tokens"] == 384
    for name in "last", "again":
        assert scope[name]["meta_info"]["cached_tokens"] > manual - 80
    assert re.search(r'tenant_hit_tokens_total.*tenant="search".* [1-9]', printed)
    hints = series(server, "hints_total", "outcome") - before
    assert hints == {"retained": 4, "released": 1, "checkpoint": 4}
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    reply = call(f"{server.url}/v1/chat/completions", chat | {"return_meta_info": True}).json()
    assert reply["choices"][0]["meta_info"]["unified_cache"] == reply["unified_cache"]
    assert SALT not in call(f"{server.url}/metrics").text + server.log()


def test_new_text_a_partial_page_and_a_fork(server):
    prompt = text(256 + 26, 1)
    with explaining(server) as client:
        assert reasons(client.ask(prompt)) == {"never_seen": 281, "alignment": 1}
        assert reasons(client.ask(prompt)) == {"alignment": 26}
        fork = client.ask(prompt[:128] + text(100, 2))
        assert reasons(fork) == {"no_checkpoint": 128, "never_seen": 99, "alignment": 1}
        assert [why["tier"] for why in client.whys] == [None, "device", None]


@pytest.mark.parametrize(
    ("pool", "length", "count"), [("kv", 480, 16), ("window", 150, 28), ("state", 90, 40)]
)
def test_each_pool_is_named_when_it_is_the_one_that_fills(server, pool, length, count):
    with explaining(server) as client:
        for seed in [*range(count)] * 2:
            client.ask(text(length, seed))
    evicted = {reason for why in client.whys for reason in reasons(why) if "evicted" in reason}
    assert evicted == {f"{pool}_evicted"}


@pytest.mark.parametrize("is_evicted", [False, True])
def test_one_changed_token_is_located(server, is_evicted):
    prompt = text(4000, 1)
    with explaining(server) as client:
        client.ask(prompt)
        for seed in range(2, 5) if is_evicted else ():
            client.ask(text(3000, seed), priority=1)
        prompt[1000] += 1
        why = client.ask(prompt)
    assert 1000 - 16 < why["diverged_at"] <= 1000
    assert not (is_evicted and why["hit_tokens"])


def test_another_salt_learns_nothing(server):
    with explaining(server) as client:
        first = client.ask(text(600, 1), cache_salt="one")
        assert client.ask(text(600, 1), cache_salt="one")["diverged_at"] > 500
        assert client.ask(text(600, 1), cache_salt="two") == client.ask(text(600, 1)) == first
        assert first["diverged_at"] == 0


def test_streams_batches_and_retractions(server):
    prompts = [text(200, 1) + text(40, seed) for seed in range(6)]
    with explaining(server) as client:
        client.ask(prompts[0])
        replies = call(f"{server.url}/generate", body(prompts, 40)).json()
        assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
        assert all(client.check(reply["meta_info"])["diverged_at"] >= 192 for reply in replies)

        events = call(f"{server.url}/generate", body(prompts[1], 12, stream=True)).text
        chunks = [json.loads(data)["meta_info"] for data in re.findall(r"data: (\{.*)", events)]
        assert len(chunks) > 1
        why = client.check(chunks[-1])
        assert why["hit_tokens"] and all(chunk["unified_cache"] == why for chunk in chunks)


def test_other_clients_find_it_in_the_log(server):
    request = {"prompt": text(300, 1), "max_tokens": 4, "model": "any"}
    ids = [call(f"{server.url}/v1/completions", request).json()["id"] for _ in range(2)]
    call(f"{server.url}/generate", body([5], rid=(forged := 'a"\nunified-cache: explain {}')))

    def logged():
        lines = re.findall(r"\] unified-cache: explain (.*)", server.log())
        whys = {why["rid"]: why for why in map(json.loads, lines)}
        return forged in whys and whys

    assert [eventually(logged)[rid]["hit_tokens"] for rid in ids] == [0, 256]


def test_a_malformed_hint_is_served_and_counted(server):
    before = series(server, "hints_total", "outcome")
    hints = envelope(action("unified-cache.retain", ttl_seconds="long"), action("kv.prefetch"))
    with explaining(server) as client:
        client.ask(text(100, 1), kv_hints=hints)
    assert series(server, "hints_total", "outcome") - before == {"malformed": 1, "unknown": 1}
    broken = body([5], kv_hints={"actions": 1})
    assert httpx.post(f"{server.url}/generate", json=broken, trust_env=False).status_code == 400


def test_agents_that_retain_come_back_to_a_hit(server):
    def share_of_returns_that_hit(**fields):
        Client(server.url).flush()
        histories, seeds, hits = [text(300, seed) for seed in range(4)], iter(range(9, 999)), []
        for _ in range(4):
            for history in histories:
                known = len(history)
                history += text(60, next(seeds))
                reply = call(f"{server.url}/generate", body(history, 4, **fields)).json()
                history += reply["output_ids"]
                hits.append(reply["meta_info"]["cached_tokens"] >= known - 96)
            with ThreadPoolExecutor(3) as pool:
                floods = [body(text(500, next(seeds))) for _ in range(24)]
                list(pool.map(call, [f"{server.url}/generate"] * 24, floods))
        return sum(hits[4:]) / len(hits[4:])

    hints = envelope(action("unified-cache.retain", ttl_seconds=900))
    retained, plain = share_of_returns_that_hit(kv_hints=hints), share_of_returns_that_hit()
    print(f"returns that hit: {retained:.0%} with retain, {plain:.0%} without")
    assert retained >= 0.95 > plain


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A Prometheus that has seen hits from every tier, two tenants, a hint and a damaged store."""
    folder = tmp_path_factory.mktemp("tiers")
    store = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "store")}
    with (
        serving(folder, TIERS.split(), **store) as server,
        CpuServer(MODEL, FLAGS[: -len(OUR_CACHE)]) as stock,
        scraping(folder, server.url, stock.url) as prometheus,
    ):

        def scraped():
            tokens = series(server, "miss_tokens_total", "").total()
            eventually(lambda: prometheus.query(f"sum({MISSES}) == {tokens}"))

        for seed in 500, 501:  # requests that arrive together wait for the first of them
            burst = [text(192, seed) + text(8, 600 + number) for number in range(6)]
            call(f"{server.url}/generate", body(burst, cache_salt="another"))
            for _ in range(2):
                call(f"{stock.url}/generate", body(text(288, seed)))
            sent = f"sglang:prompt_tokens_total == {2 * 288 * (seed - 499)}"
            eventually(partial(prometheus.query, sent))
            scraped()
        with explaining(server) as client:
            for turn in range(2):  # a rate needs two samples of each series
                hints = envelope(action("unified-cache.retain", ttl_seconds=0.1))
                prompt = text(700, turn)
                for _ in range(2):
                    client.ask(prompt, cache_salt=SALT, kv_hints=hints)
                for seed in range(10):
                    client.ask(text(700, 100 * turn + seed + 2), cache_salt=SALT, priority=1)
                client.ask(prompt, cache_salt=SALT)
                client.ask(text(100, turn), cache_salt="another")
                stored_bytes(folder / "store")
                Client(server.url).flush()
                client.ask(prompt, cache_salt=SALT)
                scraped()
            for seed in [*range(300, 400), *range(300, 310)]:  # too short for the store
                client.ask(text(150, seed), cache_salt=SALT, priority=seed)
            stored_bytes(folder / "store")
            Client(server.url).flush()
            for path in (folder / "store").glob("*.bin"):
                path.write_bytes(bytes(path.stat().st_size))
            client.ask(text(700, 0), cache_salt=SALT)
        scraped()
        yield SimpleNamespace(server=server, prometheus=prometheus, whys=client.whys)


MISSES = "sglang:unified_cache_miss_tokens_total"
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}


def test_an_explanation_names_each_tier(watched):
    assert {why["tier"] for why in watched.whys} == {None, "device", "host", "storage"}


def test_a_tenants_bytes_are_those_of_its_slots(watched):
    size = 640 * 2 * WIDTH * 4  # the last prompt's keys and values, in single precision
    query = 'sglang:unified_cache_tenant_resident_bytes{tenant="search", pool="kv", tier="device"}'
    eventually(lambda: [value for _, value in watched.prometheus.query(query)] == [size])


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_the_dashboard_draws_something(watched, title):
    drawn = []
    for target in PANELS[title]["targets"]:
        found = [
            each for each in watched.prometheus.query(target["expr"]) if math.isfinite(each[1])
        ]
        assert found, target["expr"]
        for labels, _ in found:
            assert labels.keys() == set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        drawn += [value for _, value in found]
    is_a_gauge_at_rest = title in ("Held by running requests", "Waiting for room")
    assert max(drawn) > 0 or is_a_gauge_at_rest or title == "Skipped checkpoints"


def test_the_dashboard_sets_the_canary_beside_stock(watched):
    prometheus = watched.prometheus

    def drawn(title):
        targets = PANELS[title]["targets"]
        return {each["legendFormat"]: prometheus.query(each["expr"])[0][1] for each in targets}

    hits = drawn("Hit rate")
    assert hits["stock"] == pytest.approx(256 / (2 * 288), rel=0.05)
    ours, by_tier = (
        PANELS[name]["targets"][0]["expr"] for name in ("Hit rate", "Hit rate by tier")
    )
    ((_, ratio),) = prometheus.query(f"({ours}) / sum({by_tier})")  # at one instant
    assert hits["unified-cache"] > 0 and ratio == pytest.approx(1)
    rates = drawn("Requests a second, for each server")
    assert rates["unified-cache"] > 20 * rates["stock"]
    query = re.fullmatch(r"query_result\((.*)\)", DASHBOARD["templating"]["list"][2]["query"])[1]
    ((labels, _),) = prometheus.query(query)
    assert labels["instance"] not in watched.server.url


def test_the_dashboard_shows_a_pool_that_the_cache_has_filled(watched):
    for seed in range(12):
        call(f"{watched.server.url}/generate", body(text(600, 900 + seed), cache_salt="another"))

    def fullest(title):
        queries = (target["expr"] for target in PANELS[title]["targets"])
        return max(value for query in queries for _, value in watched.prometheus.query(query))

    eventually(lambda: fullest("In use, cached slots included") > 0.85)
    assert fullest("Held by running requests") < 0.4


def test_the_dashboard_finds_its_servers_and_every_tier(watched):
    prometheus, variable = watched.prometheus, DASHBOARD["templating"]["list"][1]
    name, label = re.fullmatch(r"label_values\((.*), (.*)\)", variable["query"]).groups()
    assert [labels[label] in watched.server.url for labels, _ in prometheus.query(name)] == [True]
    tiers = prometheus.query(PANELS["Hit rate by tier"]["targets"][0]["expr"])
    assert {labels["cache_source"].partition("_")[0] for labels, _ in tiers} >= {
        "device",
        "host",
        "storage",
    }


def test_every_rule_is_evaluated_over_series_that_exist(watched):
    prometheus = watched.prometheus
    (group,) = prometheus.get("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)
    for rule in RULES:
        selectors = re.findall(r"(?:sglang|instance):[\w:]+(?:\{.*?\})?", rule["expr"])
        assert selectors and all(map(prometheus.query, selectors)), rule
    eventually(lambda: prometheus.query('ALERTS{alertname="UnifiedCacheStorageDamaged"}'))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
