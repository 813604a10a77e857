"""Public reports of wrong tokens after a hit. Every step checks each slot's content and owner."""

import sys
from contextlib import nullcontext

import pytest
from sglang.srt.runtime_context import get_parallel
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.decode_batch import DecodeBatch, decode_with_overlap, prefill_at_most
from support.in_process.points import with_margin
from support.in_process.scheduler import follow_up, serving, text

register_cpu_ci(est_time=15, suite="unit")

HYBRID = "swa+mamba"
WIDE_PAGES = {
    "shape": "mamba",
    "page": 512,
    "chunk": 8192,
    "tokens": 1 << 16,
    "server_args": {"_mamba_cache_chunk_size": 64},
}
INTERVAL_128 = {"mamba_track_interval": 128}


def test_a_state_on_the_kernels_grid_is_not_stored_at_a_wider_page(policy):
    """https://github.com/sgl-project/sglang/pull/34808

    The last state on the grid of 64 is at 20,416, but the last page ends at 19,968.
    """
    with serving(policy=policy, **WIDE_PAGES) as server:
        first = server.serve(text(20_430))
        assert server.serve([*first.prompt, *text(100)]).hit == 19_968


@pytest.mark.parametrize(("context_parallel", "hit"), [(True, 512), (False, 0)])
def test_a_state_tracked_from_a_prefix_off_the_page_is_not_stored(policy, context_parallel, hit):
    """https://github.com/sgl-project/sglang/pull/39115

    After a chunk of 64, SGLang tracks at 576 unless it knows that the tree's page is wider.
    """
    with serving(policy=policy, **WIDE_PAGES) as server:
        first = server.submit(text(605))
        prefill_at_most(server, 64, page=64)
        assert first.req.extend_end == 64
        with get_parallel().override(dcp_enabled=True) if context_parallel else nullcontext():
            server.run()
        assert server.serve(first.prompt).hit == hit


@pytest.mark.parametrize("strategy", ["extra_buffer", "extra_buffer_lazy"])
@pytest.mark.parametrize(("page", "chunk", "hit"), [(1, 2048, 960), (1, 256, 957), (16, 256, 432)])
def test_a_mixed_batch_stores_only_states_that_it_wrote(policy, strategy, page, chunk, hit):
    """https://github.com/sgl-project/sglang/issues/39342

    The batch tracks its prefills, but not a decoding request, even one that reaches a boundary.
    """
    with serving(policy=policy, shape=HYBRID, strategy=strategy, page=page, chunk=chunk) as server:
        server.model.states.fill_(-1)
        decoding = server.submit(text(127), 10)
        batch = DecodeBatch(server, decoding)
        long = server.submit(text(1000))
        while long.remaining:
            batch.mix_into_prefill()
        server.run()
        assert server.serve(follow_up(decoding)).hit == 64
        # Each chunk gives a token to the decode step, which moves the later ones off the grid.
        # A state that is off the pages too cannot be stored.
        assert server.serve([*long.prompt, *text(100)]).hit == hit


def hit_after_overlap(policy, strategy, length, pauses, interrupted=False):
    settings = {"shape": HYBRID, "strategy": strategy, "server_args": INTERVAL_128}
    with serving(policy=policy, **settings) as server:
        request = decode_with_overlap(server, length, pauses, interrupted)
        return server.serve(follow_up(request, 50)).hit


@pytest.mark.parametrize("strategy", ["extra_buffer", "extra_buffer_lazy"])
@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("length", [127, 128, 129, 255, 256, 257])
def test_overlap_leaves_a_decode_checkpoint_at_its_true_depth(
    policy, strategy, interrupted, length
):
    """https://github.com/sgl-project/sglang/pull/29792
    https://github.com/sgl-project/sglang/pull/31369

    A step is launched before the last one's result is read. So a request that ends at a boundary
    has its forward pass there, but nobody reads that result: the boundary before it is the hit.
    """

    def pauses(at):
        return interrupted and at % 128 in (127, 0) and at < length - 1

    hit = hit_after_overlap(policy, strategy, length, pauses, interrupted)
    assert hit == max((length - 1) // 128 * 128, 64)


@pytest.mark.parametrize("strategy", ["extra_buffer", "extra_buffer_lazy"])
@pytest.mark.parametrize("pause_at", [127, 128, 129, 255])
@pytest.mark.parametrize("length", [255, 256, 257])
def test_a_step_launched_past_the_end_cannot_replace_the_last_state(
    policy, strategy, pause_at, length
):
    """One pause in the overlap at a boundary makes SGLang swap its two tracking slots twice or not
    at all. The next boundary then overwrites the last state, which keeps its old label until that
    step's result is read: never, if the request has ended. The oracle checks the restored state.
    """
    overwritten = strategy == "extra_buffer" and length == 256 and pause_at in (127, 128)
    hit = hit_after_overlap(policy, strategy, length, lambda at: at == pause_at)
    assert hit == (64 if overwritten else (length - 1) // 128 * 128)


@pytest.mark.parametrize("shape", ["mamba", HYBRID])
def test_speculation_leaves_no_state_beyond_the_key(policy, shape):
    """https://github.com/vllm-project/vllm/pull/45614
    https://github.com/sgl-project/sglang/pull/35694

    vLLM dropped the last block of KV and kept the state after it. In SGLang a model with states
    has no bigram keys, so all four blocks hit. cache/test_speculation.py has more cases.
    """
    settings = {"shape": shape, "page": 16, "eagle": True, "server_args": INTERVAL_128}
    with serving(policy=policy, **settings) as server:
        request = server.submit([*server.serve(text(64)).prompt, *text(36)], 50)
        server.prefill()
        assert request.hit == 64
        server.decode(26)
        server.decode(4)  # one verify step from 126 to 130, which holds the stop token
        request.req.finished_len = 27
        server.abort(request)
        tokens = [*request.prompt, *request.output]
        assert server.cached(tokens) == server.serve(tokens[:127] + text(10), 5).hit == 64


@pytest.mark.parametrize("pool", ["state", "window"])
def test_kv_without_its_state_or_window_is_no_hit(policy, pool):
    """https://github.com/vllm-project/vllm/pull/47491"""
    with serving(policy=policy, shape=HYBRID, page=16, chunk=2048) as server:
        prompt = text(4096)
        server.serve(with_margin(server, prompt))
        assert server.cached(prompt) == 4096
        server.submit(with_margin(server, prompt + text(128)), 2)
        server.prefill()  # it now holds all the KV, and a state and a window further on
        server.evict(**{pool: 4096})
        assert server.engine.protected().full > 4096
        assert server.serve(prompt + text(10)).hit == 0


@pytest.mark.parametrize("interval", [200, 64])
def test_a_retracted_request_does_not_resume_on_anothers_state(policy, interval):
    """https://github.com/sgl-project/sglang/pull/35957
    https://github.com/sgl-project/sglang/pull/22493

    Here it is prefilled again. host/test_retraction.py plays a decode server, which parks it.
    """
    pools = {"tokens": 1024, "window_tokens": 512, "states": 6, "max_running": 1}
    with serving(policy=policy, shape=HYBRID, page=16, **pools) as server:
        request = server.submit(text(100), 300)
        server.prefill()
        while request.remaining > interval:
            assert server.decode(interval) == interval
            other = server.submit(text(600), 70)
            server.retract(request)
            while request not in server.running:
                server.step()
            assert not other.remaining
        server.run()
        assert server.serve(follow_up(request)).hit == 384


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
