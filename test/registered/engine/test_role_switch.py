"""/pd_role_switch: SGLang empties the cache, and only then changes the server's role."""

import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import (
    HAS_STATE_FREE_DECODE_CACHE,
    TELLS_A_DECODE_CACHE_TO_IGNORE_WINDOWS,
    needs,
)
from support.in_process.decode_server import DecodeServer
from support.in_process.points import prompt_point
from support.in_process.prefill_server import SWITCHABLE, Sends, switch_role
from support.in_process.scheduler import follow_up, serving, text
from unified_cache.replay.host import host_tier
from unified_cache.replay.settings import SHAPES
from unified_cache.settings import StartupError

register_cpu_ci(est_time=10, suite="unit")


@contextmanager
def switchable(role, server_args=(), **settings):
    # What SGLang tells a cache that starts on a decode server. The model does need its windows.
    gates = not (
        TELLS_A_DECODE_CACHE_TO_IGNORE_WINDOWS and role == "decode" and settings["page"] > 1
    )
    server_args = SWITCHABLE | {"disaggregation_mode": role} | dict(server_args)
    with serving(policy=None, server_args=server_args, window_gates=gates, **settings) as server:
        server.model.settings = replace(server.engine.settings, window_gates=True)
        yield server


@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("shape", ["swa", "swa+mamba"])
@pytest.mark.parametrize("roles", ["decode prefill", "prefill decode prefill"])
def test_a_hit_has_its_window_once_the_server_prefills(roles, shape, page):
    first, *later = roles.split()
    with switchable(first, shape=shape, page=page) as server:
        for role in later:
            switch_role(server.engine, role)
        sends = Sends(server.engine)
        request = server.serve(text(1024), 2)
        server.serve(text(2048), 2)  # it writes over any window slots that were freed
        assert server.serve(follow_up(request), 2).hit >= prompt_point(server, 1024)
        server.serve([*request.prompt[:600], *text(100)], 2)
        sends.check()


@pytest.mark.parametrize("roles", ["prefill decode", "decode prefill decode"])
def test_a_hit_needs_no_window_once_the_server_decodes(roles):
    first, *later = roles.split()
    with switchable(first, shape="swa", page=16) as server:
        for role in later:
            switch_role(server.engine, role)
        decoder = DecodeServer(server)
        prompt = decoder.serve(text(1024), 2).prompt
        assert server.engine.used().window == 0
        assert decoder.serve([*prompt[:608], *text(100)], 2).hit == 608


def test_the_host_has_no_window_to_evict_once_the_server_decodes():
    with switchable("prefill", host_tier(), shape="swa", page=16) as server:
        switch_role(server.engine, "decode")
        DecodeServer(server).serve(text(256), 2)
        assert server.cache.evict_host(16, list(server.cache.components)[1]) == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_nothing_is_cached_once_the_server_decodes_without_its_cache_enabled(shape):
    """SGLang then allocates a whole row and matches afterwards, so a hit would leak slots."""
    uncached = {"disaggregation_decode_enable_radix_cache": False}
    with switchable("prefill", uncached, shape=shape, page=16) as server:
        switch_role(server.engine, "decode")
        decoder, prompt = DecodeServer(server), text(512)
        assert [decoder.serve(prompt, 70).hit for _ in range(2)] == [0, 0]
        assert not any(server.engine.used())
        switch_role(server.engine, "prefill")
        hits = [server.serve([*prompt, *text(1)]).hit for _ in range(2)]
        assert hits == [0, prompt_point(server, 513)]


@needs(HAS_STATE_FREE_DECODE_CACHE)
def test_a_tree_without_states_cannot_change_its_role():
    stateless = {"SGLANG_DECODE_STATE_FREE_RADIX": "1"}
    with (
        pytest.raises(StartupError, match="--enable-pd-role-switch with SGLANG_DECODE_STATE_FREE"),
        switchable("decode", shape="mamba", page=1, strategy="no_buffer", environment=stateless),
    ):
        pass


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
