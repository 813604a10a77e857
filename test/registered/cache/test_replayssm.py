"""ReplaySSM moves a state's conv part at every decode step, and its temporal part only at times.

A prefill reads both parts and no ring, so it may only ever resume from a state where they meet.
"""

import sys
from contextlib import contextmanager
from functools import partialmethod
from unittest.mock import patch

import pytest
import torch
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
from sglang.srt.session.session_controller import Session
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text
from support.in_process.scheduler_oracle import Oracle

register_cpu_ci(est_time=15, suite="unit")

RING, PROMPT = 16, 70
DECODE = {"enable_linear_replayssm": True}
SPEC = {"enable_linear_replayssm_spec": True, "speculative_num_draft_tokens": 4}


class ReplayingOracle(Oracle):
    """`states` is the temporal part. The cursors are SGLang's own."""

    def __init__(self, engine):
        super().__init__(engine)
        self.pool = engine.states.buffers
        conv = self.pool.mamba_cache.conv[0][0]
        self.conv = conv.view(len(conv), -1).view(torch.int64)[:, 0]
        self.folds_every_step = self.pool.mamba_cache.temporal.dtype != torch.float32
        self.prefilling = False

    def prefill(self, batch, requests):
        self.prefilling = True
        super().prefill(batch, requests)
        self.prefilling = False

    def decode(self, request, start, end):
        hashes, kv = self.expected(request), request.req.kv
        at = self.state_slots(kv.mamba_pool_idx)
        cursors, index = self.pool.replayssm_write_pos, at
        if cursors is None:
            cursors, index = self.pool.replayssm_spec_write_pos, kv.req_pool_idx
        assert self.conv[at] == (hashes[start - 1] if start else 0), f"{request} read a wrong conv"
        self.conv[at] = hashes[end - 1]
        if self.prefilling:
            super().decode(request, start, end)
            cursors[index] = 0
            return
        pending = int(cursors[index])
        assert self.states[at] == hashes[start - 1 - pending], f"{request} read a wrong state"
        self.states[at] = hashes[start - 1]
        super().decode(request, start, end)
        pending = 0 if self.folds_every_step else (pending + end - start) % RING
        self.states[at], cursors[index] = hashes[end - 1 - pending], pending

    def track(self, request, slot, length):
        super().track(request, slot, length)
        self.conv[self.state_slots(slot)] = self.expected(request)[length - 1]


@contextmanager
def replaying(form, strategy="no_buffer", **settings):
    build = partialmethod(HybridReqToTokenPool.__init__, linear_replayssm_cache_len=RING, **form)
    with (
        patch.object(HybridReqToTokenPool, "__init__", build),
        serving(
            policy="adaptive",
            shape="mamba",
            strategy=strategy,
            model=ReplayingOracle,
            server_args=form,
            **settings,
        ) as server,
    ):
        yield server


def hit_after(server, steps, **fields):
    first = server.serve(text(PROMPT), steps + 1, **fields)
    return server.serve(follow_up(first), 3, **fields).hit


@pytest.mark.parametrize(
    ("steps", "hit"), [(0, PROMPT), (5, PROMPT), (RING, PROMPT + RING), (RING + 5, PROMPT)]
)
def test_an_outputs_state_is_stored_only_if_the_ring_is_empty(steps, hit):
    with replaying(DECODE) as server:
        assert hit_after(server, steps) == hit


@pytest.mark.parametrize(
    ("strategy", "dtype", "steps", "hit"),
    [
        ("no_buffer", "float32", 0, PROMPT),
        ("no_buffer", "float32", 69, PROMPT),
        ("no_buffer", "bfloat16", 69, PROMPT + 69),
        ("extra_buffer", "float32", 69, 128),
        ("extra_buffer_lazy", "float32", 69, 128),
    ],
)
def test_the_speculative_ring_leaves_only_whole_states(strategy, dtype, steps, hit):
    with replaying(SPEC, strategy, environment={"SGLANG_MAMBA_SSM_DTYPE": dtype}) as server:
        assert hit_after(server, steps) == hit


@pytest.mark.parametrize(("steps", "hit"), [(RING, PROMPT + RING), (RING + 5, PROMPT)])
def test_a_streaming_session_resumes_from_its_own_state_only_if_the_ring_is_empty(steps, hit):
    with replaying(DECODE) as server:
        server.check = server.cache.sanity_check  # the other checks know of no session's slots
        assert hit_after(server, steps, session=Session(0, "chat", streaming=True)) == hit
        server.cache.release_session("chat")


@pytest.mark.parametrize(
    ("form", "strategy"), [(DECODE, "no_buffer"), (SPEC, "no_buffer"), (SPEC, "extra_buffer")]
)
def test_random_conversations_never_resume_from_a_torn_state(form, strategy):
    with replaying(form, strategy) as server:
        assert any(request.hit for request in server.converse())


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
