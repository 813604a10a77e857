"""KV events describe the tree exactly, after every step, under the hashes that stock gives."""

import random
import sys
from array import array

import msgspec
import pytest
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.kv_events import Index
from support.in_process.scheduler import follow_up, serving, text
from unified_cache.core.tree.tree import TreeObserver
from unified_cache.replay.host import host_tier

register_cpu_ci(est_time=20, suite="unit")

PUBLISHING = {"kv_events_config": '{"publisher": "null"}'}
MODELS = {
    "full": {"shape": "full"},
    "full-paged-eagle": {"shape": "full", "page": 16, "eagle": True},
    "swa-eagle": {"shape": "swa", "eagle": True},
    "swa-paged": {"shape": "swa", "page": 16},
    "hybrid-paged": {"shape": "swa+mamba", "page": 16},
}


def take_events(server):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(server.engine.cache.take_events()))


def leaves(node, tokens=()):
    if node.end and not node.start:
        tokens = tuple(part for part in node.namespace if isinstance(part, int))
    tokens += tuple(array("q", node.tokens))
    if node.end and not node.children:
        yield node.namespace[1], tokens
    for child in node.children.values():
        yield from leaves(child, tokens)


class Changes(TreeObserver):
    def __init__(self):
        self.seen = set()

    def split(self, upper, lower):
        self.seen.add("split")

    def merging(self, upper, lower):
        self.seen.add("merge")


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_subscriber_follows_the_tree(model):
    pools = {"tokens": 1536, "window_tokens": 512, "states": 16, "chunk": 64, "max_running": 2}
    with serving(policy=None, server_args=PUBLISHING, **pools, **model) as server:
        cache, index, rng = server.engine.cache, Index(), random.Random(0)

        def compare():
            for event in take_events(server):
                index.apply(event)
            assert sorted(index.leaves(), key=repr) == sorted(leaves(cache.root_node), key=repr)
            assert len(index.prefixes) * cache.page_size == cache.total_size()[0]

        tier, changes, history = cache.contents.device, Changes(), [text(150)]
        tier.tree.observers.append(changes)
        for _ in range(20):
            for _ in range(2):
                earlier = rng.choice(history)
                prompt = earlier[: rng.choice([250, rng.randrange(250)])] + text(rng.randint(2, 70))
                request = server.submit(prompt, 20, cache_salt=rng.choice([None, None, "a", "b"]))
                history.append(follow_up(request))
            while server.unfinished:
                server.step()
                compare()
        assert index.removed_blocks
        assert "split" in changes.seen
        if model["shape"] != "full":
            assert "merge" in changes.seen
            server.evict(window=512)  # KV goes only by pruning
            compare()
            assert not index.prefixes
        server.serve(text(100))
        assert server.flush()
        compare()
        assert not index.prefixes


@pytest.mark.parametrize("eagle", [False, True])
@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize(
    "namespace",
    [{}, {"cache_salt": "a"}, {"extra_key": "b"}, {"cache_salt": "a", "extra_key": "b"}],
)
def test_blocks_are_named_as_stock_names_them(eagle, page, namespace, policy):
    first, branch, output = text(100), text(40), text(20)

    def blocks(**backend):
        settings = {"page": page, "eagle": eagle, "chunk": 64, "server_args": PUBLISHING, **backend}
        with serving(policy=policy, **settings) as server:
            server.serve(first, output, **namespace)
            server.serve(first[:50] + branch, output, **namespace)
            index = Index()
            for event in take_events(server):
                index.apply(event)
            return index.prefixes

    ours = blocks()
    assert ours
    assert ours == blocks(backend=None)


@pytest.mark.parametrize("tiers", [{}, host_tier("write_through", 2)], ids=["device", "host"])
def test_a_new_server_tells_routers_to_forget_its_blocks(tiers):
    with serving(policy=None, server_args=PUBLISHING | tiers) as server:
        assert [event["type"] for event in take_events(server)] == ["AllBlocksCleared"]


def test_only_a_sessions_own_stores_carry_its_id(policy):

    with serving(policy=policy, server_args=PUBLISHING) as server:
        take_events(server)
        server.serve(text(10), session_id="chat")
        slots = server.engine.allocator.alloc(10)
        server.engine.cache.insert(InsertParams(key=RadixKey(array("q", text(10))), value=slots))
        assert [event.get("session_id") for event in take_events(server)] == ["chat", None]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
