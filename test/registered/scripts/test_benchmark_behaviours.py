"""The benchmark patches the cache from outside, so each patch must be seen to take effect."""

import sys

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import SPLITS_PREFILL_AT_A_FORK
from support.commands import script
from support.in_process.points import with_margin
from support.in_process.scheduler import follow_up, text
from support.in_process.traffic import make_lru_miss, traffic
from support.inputs.traces import conversations, write_trace
from unified_cache.replay.host import host_tier

register_cpu_ci(est_time=25, suite="unit")

benchmark = script("benchmark_behaviours")

SIGNS = {}
"""For each behaviour, pools and a scene that returns whether the behaviour showed."""


def sign(name, shape="mamba", **settings):
    def register(scene):
        SIGNS[name] = scene, {"shape": shape, **settings}
        return scene

    return register


def prefill(server, prompt):
    server.submit(prompt, text(2))
    while not server.running:
        server.prefill()


def drop_replies(server):
    for _ in range(30):
        prompt = text(64)
        for _ in range(3):
            prompt = [*server.serve(prompt + text(64), 70).prompt]


@sign("snapshot-clock", chunk=64)
def a_state_that_is_only_passed_stays_old(server):
    passed, other = text(128), text(64)
    for prompt in (passed, other, passed + text(1)):
        server.serve(prompt)
    server.engine.evict(state=1)
    return server.serve(other + text(1)).hit == 64


@sign("early-window-freeing", "swa")
def a_long_prefill_keeps_few_window_slots(server):
    prefill(server, text(2048))
    return server.engine.used().window < 1024


@sign("tail-pruning")
def kv_goes_with_its_last_state(server):
    server.serve(with_margin(server, text(128)))
    server.engine.evict(state=1)
    return server.engine.used().full == 0


@sign("lasting-counts")
def a_prompt_that_was_popular_before_its_eviction_outlasts_a_newer_one(server):
    popular = text(64)
    for _ in range(3):
        server.serve(popular + text(1))
    server.engine.evict(state=1)
    server.serve(popular + text(1))
    server.serve(text(64))
    server.engine.evict(state=1)
    return server.serve(popular + text(1)).hit == 64


@sign("learning", states=14)
def outputs_that_nobody_sends_back_go_first(server):
    server.chat(96, sends_output=False, users=8)
    return server.chat(32, sends_output=False, users=8) >= 0.9


@sign("evicted-history", chunk=512)
@sign("remembered-forks", chunk=512)
def a_fork_from_an_evicted_prompt_gets_a_checkpoint(server):
    shared = text(330)
    server.serve(shared + text(700))
    server.engine.evict(state=64)
    server.serve(shared + text(700))
    return server.serve(shared + text(700)).hit == 320


@sign("tokens-saved")
def a_state_that_saves_more_outlasts_a_newer_one(server):
    make_lru_miss(server)
    long = server.serve(with_margin(server, text(256))).prompt
    server.serve(text(64))
    server.engine.evict(state=1)
    return server.serve([*long, *text(1)]).hit == 256


@sign("skipped-chunk-ends", chunk=64)
def most_chunks_of_a_long_prompt_get_no_checkpoint(server):
    make_lru_miss(server)
    server.serve(text(64 * 40))
    return server.engine.cache.monitor.counts().declined > 0


@sign("fork-or-prompt-end", chunk=1024)
def a_fork_yields_to_a_prompt_end_that_is_needed(server):
    if SPLITS_PREFILL_AT_A_FORK:
        pytest.skip("SGLang takes both states, so the policy is never asked")
    drop_replies(server)
    shared = text(128)
    return [server.serve(shared + text(800)).hit for _ in range(3)][-1] == 0


@sign("early-unlock")
def a_running_request_locks_no_state(server):
    prefill(server, text(128))
    return server.engine.protected().state == 0


@sign("queue-protection")
def what_a_queued_request_needs_goes_last(server):
    make_lru_miss(server)
    awaited = server.serve(text(64)).prompt
    server.serve(with_margin(server, text(256)))
    server.refuse(queued := server.submit([*awaited, *text(1)], text(1)))
    server.engine.evict(state=1)
    server.run()
    return queued.hit == 64


@sign("loans", server_args=host_tier("write_back"))
def the_host_takes_no_kv_that_the_device_still_has(server):
    server.serve(follow_up(server.serve(text(256))) + text(256))
    server.engine.evict(state=1)
    return server.engine.cache.contents.host.tier.tree.borrowed > 0


@pytest.mark.parametrize("behaviour", benchmark.BEHAVIOURS, ids=lambda b: f"{b.name}-{b.policy}")
def test_a_behaviour_shows_until_it_is_taken_out(behaviour):
    scene, settings = SIGNS[behaviour.name]

    def shows():
        with traffic(behaviour.policy, **settings) as server:
            shown = scene(server)
            server.run()
            server.flush()  # a patch may leave what the last checks would object to
        return shown

    assert shows()
    with behaviour.removed():
        assert not shows()


def test_the_command_prints_a_row_for_each(tmp_path):
    trace = write_trace(tmp_path, conversations(24, 3))
    flags = ["--trace", str(trace), "output", "0", "--cell", "swa+mamba", "900000", "default"]
    result = CliRunner().invoke(benchmark.main, flags, catch_exceptions=False)

    rows = [line.strip("| ").split(" | ") for line in result.output.splitlines()[2:]]
    rates = {(name, policy): rate for policy, name, rate in rows}
    assert all("%" in rates[behaviour[:2]] for behaviour in benchmark.BEHAVIOURS), result.output


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
