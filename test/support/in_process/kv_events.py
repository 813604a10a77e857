"""What a KV-aware router makes of a cache's events."""

from contextlib import contextmanager

import msgspec
import zmq

_PATIENCE_MS = 120_000


class Index:
    """Rebuilds the cached prefixes from events in their wire form, and refuses any that a router
    could not apply. A prefix is its salt and its tokens.
    """

    def __init__(self):
        self.prefixes = {}
        self.removed_blocks = 0
        self._parents = {}
        self._children = {None: 0}

    def apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.__init__()
        elif event["type"] == "BlockStored":
            self._store(event)
        else:
            for block in event["block_hashes"]:
                del self.prefixes[block]
                self._children[self._parents.pop(block)] -= 1
                self.removed_blocks += 1
            orphaned = [block for block in event["block_hashes"] if self._children.pop(block)]
            assert not orphaned, "blocks were removed before their children"

    def _store(self, event):
        parent, size, salt = (
            event["parent_block_hash"],
            event["block_size"],
            event.get("cache_salt"),
        )
        for number, block in enumerate(event["block_hashes"]):
            assert block not in self.prefixes, "a block was stored twice"
            page = event["token_ids"][number * size : (number + 1) * size]
            known_salt, tokens = (salt, ()) if parent is None else self.prefixes[parent]
            assert known_salt == salt
            if isinstance(page[0], list):  # with EAGLE, each position comes with the next token
                assert [pair[0] for pair in page[1:]] == [pair[1] for pair in page[:-1]]
                tokens = tokens or (page[0][0],)
                assert tokens[-1] == page[0][0]
                page = [pair[1] for pair in page]
            self.prefixes[block] = salt, (*tokens, *page)
            self._parents[block], self._children[block] = parent, 0
            self._children[parent] += 1
            parent = block

    def leaves(self):
        return [prefix for block, prefix in self.prefixes.items() if not self._children[block]]


class Subscriber:
    def __init__(self, socket):
        self.index = Index()
        self._socket = socket
        self._number = None
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        config = {"publisher": "zmq", "endpoint": f"tcp://127.0.0.1:{port}"}
        self.flags = ["--kv-events-config", msgspec.json.encode(config).decode()]
        # A bound socket tells a new publisher what it wants only when it is next used.
        socket.subscribe(b"")

    def flush(self, client):
        """Empty the cache, and follow it from there."""
        self._number = None
        while self._socket.poll(100):
            self._socket.recv_multipart()
        client.flush()
        self._read_until(lambda event: event["type"] == "AllBlocksCleared", skip=True)
        assert not self.index.prefixes

    def catch_up(self, client):
        """Store a marker, and read as far as that."""
        salt = f"marker {self._number}"
        client.generate(range(1, 19), 1, cache_salt=salt)  # one page, too short for a margin
        self._read_until(lambda event: event.get("cache_salt") == salt)

    def _read_until(self, is_last, skip=False):
        found = False
        while not found:
            assert self._socket.poll(_PATIENCE_MS), "the event never came"
            _, number, batch = self._socket.recv_multipart()
            number = int.from_bytes(number, "big")
            assert self._number in (None, number - 1), "a batch of events was lost"
            self._number = number
            for event in msgspec.msgpack.decode(batch)[1]:
                found = found or is_last(event)
                if found or not skip:
                    self.index.apply(event)


@contextmanager
def subscribe():
    """Listen on loopback. A server that is given the subscriber's `flags` connects to it."""
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        yield Subscriber(socket)


def assert_knows_the_cache(subscriber, client, played, bigram=False):
    """Every leaf that the subscriber knows is a hit, and it has missed no part of any prompt."""
    for turn in played:
        subscriber.catch_up(client)
        prompt, known = tuple(turn.prompt), subscriber.index.prefixes.values()
        longest = max((len(t) for s, t in known if s is None and prompt[: len(t)] == t), default=0)
        assert client.generate(prompt, 1).cached_tokens <= longest

        subscriber.catch_up(client)
        salt, tokens = max(subscriber.index.leaves(), key=lambda leaf: hash(leaf[1][-3:]))
        hit = client.generate([*tokens, 300, 301], 1, cache_salt=salt).cached_tokens
        assert hit == len(tokens) - bigram
