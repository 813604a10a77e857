"""Public reports of leaked slots and failed assertions. Every step checks each slot's owner."""

import random
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.points import with_margin
from support.in_process.scheduler import follow_up, serving, text

register_cpu_ci(est_time=15, suite="unit")

HYBRID = "swa+mamba"


@pytest.mark.parametrize("chunk", [256, 2048])
@pytest.mark.parametrize("length", [1023, 1024, 1025])
def test_a_bigram_key_keeps_a_whole_window(policy, chunk, length):
    """https://github.com/sgl-project/sglang/pull/34823
    https://github.com/sgl-project/sglang/pull/34870

    Under EAGLE, 1,024 tokens are stored up to 960. The window must be measured from there.
    """
    with serving(
        policy=policy, shape="swa", eagle=True, window=127, page=64, chunk=chunk
    ) as server:
        first = server.submit(text(length), 11)
        while first not in server.running:
            server.prefill()
        assert server.cached(first.prompt) == (length - 1) // 64 * 64
        server.run(decode_steps=1)
        assert server.serve([*first.prompt, *text(64)]).hit == (length - 1) // 64 * 64


def test_a_checkpoint_with_no_free_state_is_skipped(policy):
    """https://github.com/sgl-project/sglang/pull/36770

    All 32 states are the request's own two, or cached and locked.
    """
    settings = {"shape": "mamba", "page": 64, "tokens": 1 << 15, "states": 32, "chunk": 4096}
    with serving(
        policy=policy, server_args={"disable_overlap_schedule": True}, **settings
    ) as server:
        cache = server.cache
        others = [server.serve(text(64)).prompt for _ in range(30)]
        long = server.submit(text(20_000), 2)
        server.prefill()
        locks = [server.hold(prompt) for prompt in others]
        assert server.engine.protected().state == 30
        assert server.engine.free().state == 0
        while long not in server.running:
            assert server.prefill()
        assert cache.monitor.counts().no_room > 0
        assert server.cached(long.prompt) == 0
        server.run()
        for lock in locks:
            cache.unlock(lock)
        assert [server.cached(prompt) for prompt in others] == [64] * 30
        server.serve(long.prompt)
        assert server.serve(long.prompt).hit == 19_968


@pytest.mark.parametrize("shape", ["mamba", HYBRID])
def test_a_match_that_is_not_admitted_keeps_no_state_slot(policy, shape):
    """https://github.com/sgl-project/sglang/pull/12693
    https://github.com/sgl-project/sglang/pull/21404
    https://github.com/sgl-project/sglang/pull/20182

    To the cache, a timeout in the queue is an abort.
    """
    with serving(policy=policy, shape=shape, page=16) as server:
        first = server.serve(with_margin(server, text(256)))
        free, evictable = server.engine.free(), server.engine.evictable()
        aborted = server.submit(follow_up(first))
        server.refuse(aborted)
        server.abort(aborted)
        patient = server.submit(follow_up(first))
        for _ in range(100):
            server.refuse(patient)
        assert (server.engine.free(), server.engine.evictable()) == (free, evictable)
        server.run()
        assert patient.hit == 256
        assert server.engine.free().state == free.state
        assert not any(server.engine.protected())


@pytest.mark.parametrize("paused", [False, True])
def test_a_prefill_cut_short_after_any_chunk_leaves_nothing_behind(policy, paused):
    """https://github.com/ModelTC/LightLLM/pull/1348

    SGLang pauses a prefill by running other batches before its next chunk.
    """

    def usual_day(server):
        first = server.serve(text(5 * 256), 70)
        return server.serve(follow_up(first)).hit, server.engine.used()

    with serving(policy=policy, shape=HYBRID, page=16) as server:
        when_new = usual_day(server)
        for chunks in (1, 2, 3, 4):
            server.submit(text(10), 20)
            server.prefill()
            long = server.submit(text(5 * 256))
            for _ in range(chunks):
                server.prefill()
            assert server.chunked is long
            if paused:
                server.decode()
                server.evict(full=8192, window=4096, state=64)
            else:
                server.abort(long)
            server.run()
            assert not any(server.engine.protected())
        misses = [server.submit(text(5)) for _ in range(100)]
        server.run()
        assert not any(request.hit for request in misses)
        server.engine.drain()
        assert usual_day(server) == when_new


@pytest.mark.parametrize("shape", ["swa", HYBRID])
def test_a_long_speculative_decode_holds_a_bounded_window(policy, shape):
    """https://github.com/sgl-project/sglang/pull/33805

    DFLASH's decode path never asked for its window to be freed. In both supported versions it
    does, so what is left to the cache is to free it, whatever the length of a step.
    """
    pools = {"tokens": 20_480, "window_tokens": 2048, "window": 128, "page": 16}
    with serving(policy=policy, shape=shape, eagle=True, **pools) as server:
        request, rng, most = server.submit(text(200), 10_000), random.Random(0), 0
        while request not in server.running:
            server.prefill()
        while request.remaining:
            # The steps in the middle are taken many at once, to save time.
            short = not 150 < request.remaining < 9850
            assert server.decode(rng.randint(1, 5) if short else 128)
            most = max(most, server.engine.used().window)
        assert not request.req.retracted_stain
        assert most <= 5 * 128


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
