"""What tests of real servers share: prompts, waiting, and the routes that operators use."""

import random
import time
from collections import Counter
from contextlib import contextmanager, suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from unified_cache.tools.client import Generation
from unified_cache.tools.conversations import PlayedTurn


def call(url, body=None):
    method = "GET" if body is None else "POST"
    return httpx.request(method, url, json=body, timeout=600, trust_env=False).raise_for_status()


def text(length, seed):
    return random.Random(seed).choices(range(16, 256), k=length)


def eventually(condition, seconds=60):
    for _ in range(10 * seconds):
        with suppress(httpx.HTTPError):
            if result := condition():
                return result
        time.sleep(0.1)
    raise AssertionError(f"it did not happen within {seconds} s")


def listening_addresses():
    """Of all the processes that this one has started."""
    return {
        connection.laddr.ip
        for process in psutil.Process().children(recursive=True)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def read_metrics(url):
    """Each of SGLang's metrics, summed over its labels."""
    totals = Counter()
    for family in text_string_to_metric_families(call(f"{url}/metrics").text):
        for sample in family.samples:
            totals[sample.name.removeprefix("sglang:")] += sample.value
    return totals


class StreamingSession:
    """A conversation whose history the server keeps, so that a turn sends only what is new."""

    def __init__(self, url, **options):
        self.history = []
        opening = {"capacity_of_str_len": 0, "streaming": True}
        self.id = call(f"{url}/open_session", opening).json()
        self._url, self._params = url, {"id": self.id, **options}

    def say(self, tokens, reply_length):
        sampling = {"temperature": 0, "max_new_tokens": reply_length, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "session_params": self._params}
        reply = call(f"{self._url}/generate", body).json()
        prompt = self.history + tokens
        self.history = prompt + reply["output_ids"]
        assert len(reply["output_ids"]) == reply_length, reply
        meta = reply["meta_info"]
        counts = meta["cached_tokens"], meta.get("spec_verify_ct", 0)
        return PlayedTurn(prompt, Generation(reply["output_ids"], [], *counts))


@contextmanager
def streaming_session(url, **options):
    session = StreamingSession(url, **options)
    try:
        yield session
    finally:
        call(f"{url}/close_session", {"session_id": session.id})
