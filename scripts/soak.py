"""Soak a real CPU server on small pools, and hold every output to the exact model's oracle."""

import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory
from typing import Any

# Before numpy loads: its idle threads would spin, and make the oracle six times dearer.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

from unified_cache.cpu.exact import ExactModel
from unified_cache.cpu.server import CpuServer, ServerError
from unified_cache.names import BACKEND
from unified_cache.tools.client import Client, ClientError, Generation
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle, matches_oracle_logprobs

MODEL = ExactModel("MSF")
FLAGS = f"""
    --radix-cache-backend {BACKEND} --enable-metrics --log-level-http warning
    --page-size 8 --mamba-radix-cache-strategy extra_buffer --mamba-track-interval 16
    --max-total-tokens 2560 --swa-full-tokens-ratio 0.42 --max-mamba-cache-size 60
    --max-running-requests 12 --chunked-prefill-size 128
""".split()
HOST_TIER = ["--enable-hierarchical-cache", "--hicache-ratio", "2"]
STORE = ["--hicache-storage-backend", "file"]
STORE_VARIABLE = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"
ENVIRONMENT = {
    "SGLANG_TEST_RETRACT": "1",
    "SGLANG_TEST_RETRACT_INTERVAL": "11",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
    "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": "1",
}
USERS = 16
LONGEST_ROUND = 500
LONGEST_HISTORY = 320
ABORT_CHANCE = 0.12
SAMPLING_CHANCE = 0.2
SCORING_CHANCE = 0.25
"""That a request asks for its prompt's logprobs, from a random position. Its hit ends there."""
# Sizes of a user's new text. Rounds take turns, since each kind fills another pool first.
TEXT_LENGTHS = (1, 8, 20, 40, 90), (1, 20, 60, 140, 260), (1, 4, 12, 20)
REPLY_LENGTHS = 1, 2, 4, 8, 12, 20, 45
POOL_GAUGES = "kv_used_tokens", "swa_used_tokens", "mamba_used_tokens"
"""What is neither free nor evictable."""
REQUIRED = (
    *("hits", "aborts before any output", "aborts while decoding", "retractions"),
    *("evictions", "flushes", "sampled tokens checked", "input logprobs checked"),
)


class SoakError(RuntimeError):
    """The server did wrong, or the run proved too little."""


def logprobs_of(reply: dict[str, Any], side: str) -> list[float]:
    return [entry[0] for entry in reply["meta_info"].get(f"{side}_token_logprobs") or ()]


def hit_in_store(meta: dict[str, Any]) -> int:
    return int((meta.get("cached_tokens_details") or {}).get("storage") or 0)


def fault_in(body: dict[str, Any], reply: dict[str, Any]) -> str | None:
    """Name what is wrong with a reply. A sampled one is known by its logprobs."""
    prompt, sampling, output = body["input_ids"], body["sampling_params"], reply["output_ids"]
    aborted = reply["meta_info"]["finish_reason"]["type"] == "abort"
    if not (aborted or len(output) == sampling["max_new_tokens"]):
        return "output length"
    if not output:
        return None
    turn = PlayedTurn(prompt, Generation(output, [], 0))
    if not (sampling["temperature"] or matches_oracle(MODEL, turn)):
        return "output"
    if not body["return_logprob"]:
        return None
    if not matches_oracle_logprobs(MODEL, prompt, output, logprobs_of(reply, "output")):
        return "output logprobs"
    if given := body["logprob_start_len"] + 1:  # the first token in range gets no logprob
        scores = logprobs_of(reply, "input")[1:]
        if not matches_oracle_logprobs(MODEL, prompt[:given], prompt[given:], scores):
            return "input logprobs"
    return None


class Soak:
    def __init__(self, url: str, http: httpx.Client, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._client, self._http = Client(url), http
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._in_flight: list[str] = []
        self._histories: list[tuple[list[int], str | None]] = []
        self._openings = [self._text(length) for length in (0, 0, 24, 50, 70)]

    def play(self, requests: int, text_lengths: Sequence[int]) -> None:
        first = self.counts["requests"]
        with ThreadPoolExecutor(USERS) as users:
            numbers = range(first, first + requests)
            list(users.map(lambda number: self._request(number, text_lengths), numbers))

    def _text(self, length: int) -> list[int]:
        return self._random.choices(range(1, MODEL.vocab_size), k=length)

    def _next_prompt(self, text_lengths: Sequence[int]) -> tuple[list[int], str | None]:
        """Begin a conversation, or continue, fork or repeat a recent one."""
        rng = self._random
        new = self._text(rng.choice(text_lengths))
        if not self._histories or rng.random() < 0.3:
            return rng.choice(self._openings) + new, rng.choice([None, None, "tenant"])
        history, salt = rng.choice(self._histories[-rng.choice([4, 16, 64]) :])
        if rng.random() < 0.3 or len(history) + len(new) > LONGEST_HISTORY:
            history = history[: rng.randint(1, len(history))]
        return (history + new * (rng.random() < 0.9))[:LONGEST_HISTORY], salt

    def _request(self, number: int, text_lengths: Sequence[int]) -> None:
        name = f"<{number}>"  # SGLang aborts every request whose name begins with the one given
        with self._lock:
            prompt, salt = self._next_prompt(text_lengths)
            length = self._random.choice(REPLY_LENGTHS)
            aborts = self._in_flight and self._random.random() < ABORT_CHANCE
            victim = self._random.choice(self._in_flight) if aborts else None
            self._in_flight.append(name)
            samples = self._random.random() < SAMPLING_CHANCE
            scores = self._random.random() < SCORING_CHANCE
            scored_from = self._random.randrange(len(prompt)) if scores else -1
        if victim:
            self._http.post("/abort_request", json={"rid": victim}).raise_for_status()
        sampling = {"temperature": int(samples), "max_new_tokens": length, "ignore_eos": True}
        body = {
            "rid": name,
            "input_ids": prompt,
            "cache_salt": salt,
            "sampling_params": sampling,
            "return_logprob": samples or scores,
            "logprob_start_len": scored_from,
        }
        reply = self._http.post("/generate", json=body).raise_for_status().json()
        with self._lock:
            self._in_flight.remove(name)
            self._check(body, reply)
            self._histories.append((prompt + reply["output_ids"], salt))

    def _check(self, body: dict[str, Any], reply: dict[str, Any]) -> None:
        prompt, sampling = body["input_ids"], body["sampling_params"]
        output, meta = reply["output_ids"], reply["meta_info"]
        aborted, hit = meta["finish_reason"]["type"] == "abort", meta.get("cached_tokens", 0)
        if fault := fault_in(body, reply):
            raise SoakError(f"Wrong {fault}.\nRequest: {body}\nReply: {reply}")
        self.counts.update(
            {
                "requests": 1,
                "output tokens checked": len(output),
                "sampled tokens checked": len(output) * sampling["temperature"],
                "input logprobs checked": len(logprobs_of(reply, "input")[1:]),
                "prompt tokens": len(prompt),
                "cached prompt tokens": hit,
                "tokens read from the store": hit_in_store(meta),
                "hits": int(hit > 0),
                "aborts before any output": int(aborted and not output),
                "aborts while decoding": int(aborted and bool(output)),
                "retractions": meta.get("num_retractions", 0),
            }
        )

    def check_for_leaks(self) -> None:
        """Must come before a flush, which refills the pools whatever they have lost.

        When idle, SGLang ends the server unless each slot is free or in the cache, and the cache
        recounts its tree. Those checks accept a slot that stays locked. The gauges show that one.
        """
        for _ in range(5):  # a copy to the host holds its locks for a moment
            self._let_idle()
            self._client.generate([1], 1)  # sets the gauges, and is too short to be cached
            self._let_idle()
            series = self._read_metrics()
            if not (held := {name: series[name] for name in POOL_GAUGES if series[name]}):
                self.counts["leak checks"] += 1
                return
        raise SoakError(f"Slots have leaked. With no request running, the server reports {held}.")

    def _let_idle(self) -> None:
        """Each answer takes a turn of the scheduler's loop, and its last batch at most two."""
        for _ in range(4):
            self._client.server_info()

    def flush(self) -> None:
        witness = self._text(40)
        hits = [self._client.generate(witness, 1).cached_tokens for _ in range(2)]
        self._client.flush()
        body = {"input_ids": witness, "sampling_params": {"max_new_tokens": 1}}
        meta = self._http.post("/generate", json=body).raise_for_status().json()["meta_info"]
        if not hits[1] or meta["cached_tokens"] > hit_in_store(meta):  # a store outlasts a flush
            raise SoakError("A prompt must hit before a flush and miss after it, and did not.")
        self.counts["flushes"] += 1

    def count_evictions(self) -> None:
        series = self._read_metrics()
        for pool in ("kv", "window", "state"):
            evicted = int(series[f"unified_cache_eviction_age_seconds_count/{pool}"])
            self.counts.update({f"evictions for the {pool} pool": evicted, "evictions": evicted})
        self.counts["tokens loaded from the host"] = int(series.get("load_back_tokens_total", 0))

    def _read_metrics(self) -> dict[str, float]:
        """A plain dict, so that a series that SGLang has renamed is an error and not a zero."""
        series: dict[str, float] = {}
        page = self._http.get("/metrics").raise_for_status().text
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                name = sample.name.removeprefix("sglang:")
                for key in {name, f"{name}/{sample.labels.get('pool')}"}:
                    series[key] = series.get(key, 0) + sample.value
        return series


def soak(url: str, requests: int, seed: int) -> Counter[str]:
    """Play rounds of traffic, each followed by a leak check and a flush. Return what happened."""
    longest = min(LONGEST_ROUND, -(-requests // len(TEXT_LENGTHS)))
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(base_url=url, timeout=600, limits=limits, trust_env=False) as http:
        run = Soak(url, http, seed)
        for number, done in enumerate(range(0, requests, longest)):
            run.play(min(longest, requests - done), TEXT_LENGTHS[number % len(TEXT_LENGTHS)])
            run.check_for_leaks()
            run.flush()
            print(f"{run.counts['requests']:,} of {requests:,} requests", file=sys.stderr)
        run.count_evictions()
    return run.counts


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--requests", type=click.IntRange(min=1), default=10_000, show_default=True)
@click.option("--seed", default=0, show_default=True, help="For the traffic. Timing varies too.")
@click.option("--host-tier", is_flag=True, help="Add host pools, and require loads from them.")
@click.option("--storage", is_flag=True, help="Add a store behind them, and require hits in it.")
@click.argument("sglang_flags", nargs=-1, type=click.UNPROCESSED)
def main(
    requests: int, seed: int, host_tier: bool, storage: bool, sglang_flags: Sequence[str]
) -> None:
    """Send forking conversations to a FULL+SWA+mamba model, with aborts, retractions and flushes.

    Some requests sample, and some ask for their prompt's logprobs. Fails on a wrong token or
    logprob, a leak or a crash, and if any of those events never happened.
    """
    host_tier |= storage
    flags = [*FLAGS, *HOST_TIER * host_tier, *STORE * storage, *sglang_flags]
    try:
        with (
            TemporaryDirectory() as folder,
            CpuServer(MODEL, flags, env=ENVIRONMENT | {STORE_VARIABLE: folder}) as server,
        ):
            try:
                counts = soak(server.url, requests, seed)
            except (SoakError, ClientError, httpx.HTTPError) as error:
                tail = "\n".join(server.log().splitlines()[-40:])
                raise SoakError(f"{error}\n\nThe end of the server's log:\n{tail}") from error
    except (SoakError, ServerError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    for name, count in counts.items():
        print(f"{count:>10,} {name}")
    required = [*REQUIRED, *["tokens loaded from the host"] * host_tier]
    required += ["tokens read from the store"] * storage
    if missing := [name for name in required if not counts[name]]:
        raise click.ClickException(f"The run had no {', no '.join(missing)}. Raise --requests.")
    print("No wrong output and no leak.")


if __name__ == "__main__":
    main()
