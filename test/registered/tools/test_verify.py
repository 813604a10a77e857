"""`unified-cache verify`: its sizes, its verdicts, and what it says of an unfit server."""

import json
import signal
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import job
from unified_cache.tools.verify import Limits, choose_sizes, verify, write_script

register_cpu_ci(est_time=6, suite="unit")
pytestmark = pytest.mark.without_sglang

KEY = "a-secret-key"
INFO = {
    "page_size": 64,
    "chunked_prefill_size": 8192,
    "mamba_track_interval": 256,
    "max_total_num_tokens": 500_000,
    "max_req_input_len": 131_066,
    "api_key": KEY,
}


@contextmanager
def endpoint(answer):
    """Serve `answer(body)`, a status, a text and maybe a location. Yields a URL and its log."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            seen.append((self.path, self.headers["Authorization"], body))
            status, text, *location = answer(body)
            with suppress(ConnectionError):
                self.send_response(status)
                if location:
                    self.send_header("Location", *location)
                self.end_headers()
                self.wfile.write(text.encode())

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def scripted(*, hit=-1.0, miss=-1.0, short=None, caches=True, drops_salt=False, **info):
    """Answers with chosen logprobs: -1 in a cold run. A prompt hits if its start has been seen.

    `short` is for the misses that are shorter than a window of 4,096.
    """
    starts = set()

    def answer(body):
        if body is None:
            return 200, json.dumps(INFO | info)
        ids, length = body["input_ids"], body["sampling_params"]["max_new_tokens"]
        start = (drops_salt or body["cache_salt"], *ids[:64])
        cached = 64 * (caches and start in starts)
        starts.add(start)
        missed = short if short and len(ids) < 4096 else miss
        meta = {
            "finish_reason": {"type": "length"},
            "cached_tokens": cached,
            "output_token_logprobs": [[hit if cached else missed]] * length,
            "input_token_logprobs": [[-1.0]] * (len(ids) - body.get("logprob_start_len", len(ids))),
        }
        return 200, json.dumps({"output_ids": [7] * length, "meta_info": meta})

    return answer


def invoke(url, *options, key=KEY):
    result = CliRunner().invoke(verify, ["--url", url, *options], env={"SGLANG_API_KEY": key})
    assert KEY not in result.stdout + result.stderr
    return result


@pytest.mark.parametrize(
    ("server", "options", "code", "words"),
    [
        ({"hit": -1.05, "miss": -1.05}, [], 0, "PASS"),
        ({"hit": -1.1}, [], 1, "Suspect the cache"),
        ({"hit": -1.1}, ["--threshold", "0.01"], 0, "PASS"),
        ({"hit": -1.1, "miss": -1.1}, [], 1, "Suspect the kernels"),
        ({"hit": -1.1, "miss": -1.1, "short": -1.0}, [], 0, "comes from the kernels"),
        ({"hit": -1.2, "miss": -1.1, "short": -1.0}, [], 1, "Suspect the cache"),
        ({"hit": -1.5, "miss": -1.1}, [], 1, "Suspect the cache"),
        ({"hit": None, "miss": None}, [], 1, "Suspect the kernels"),
        ({"hit": None}, [], 1, "not finite"),
        ({"hit": -1e4}, [], 1, "not finite"),
        ({"caches": False}, [], 3, "UNCHECKED"),
        ({"max_req_input_len": 4090}, [], 0, "a prefill chunk of 8,192 tokens"),
    ],
)
def test_verdicts(server, options, code, words):
    with endpoint(scripted(**server)) as (url, _):
        result = invoke(url, *options)
    assert result.exit_code == code
    assert words in result.stdout


@pytest.mark.parametrize("has_states", [True, False])
def test_only_a_model_with_states_has_a_tracking_interval_to_cross(has_states):
    with endpoint(scripted(max_req_input_len=1000, uses_mamba_radix_cache=has_states)) as (url, _):
        assert ("mamba" in invoke(url).stdout) == has_states


def test_json_has_a_version_and_no_nan():
    with endpoint(scripted(hit=None)) as (url, _):
        result = json.loads(invoke(url, "--json").stdout, parse_constant=pytest.fail)
    assert (result["format_version"], result["verdict"]) == (1, "fail")
    assert result["hit_vs_cold"]["mean_kl"] is None
    assert result["prefill_vs_decode"]["mean_kl"] == 0
    assert result["reuse"]["cached_tokens"] == 64 * result["hit_vs_cold"]["requests"] > 0


@pytest.mark.parametrize(
    ("info", "rank"), [({}, None), ({"dp_size": 2}, 0), ({"attn_dp_size": 8}, 0)]
)
def test_requests_carry_the_key_and_reach_one_cache_which_is_never_flushed(info, rank):
    with endpoint(scripted(**info)) as (url, seen):
        assert invoke(url, key=f"{KEY}\n").exit_code == 0
    paths, keys, bodies = zip(*seen, strict=True)
    assert set(paths) == {"/server_info", "/generate"}
    assert set(keys) == {f"Bearer {KEY}"}
    assert {body.get("routed_dp_rank") for body in bodies[1:]} == {rank}


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda _: (401, KEY), "refused the API key"),
        (lambda _: (403, ""), "refused the API key"),
        (lambda _: (404, ""), "without /v1"),
        (lambda _: (500, f"bad\x1b header {KEY}"), "500: bad  header [API key]"),
        (lambda _: (200, "<html>"), "/server_info is not SGLang's"),
        (lambda _: (200, "[]"), "/server_info is not SGLang's"),
        (lambda _: (200, "[" * 100_000), "/server_info is not SGLang's"),
        (scripted(page_size=float("inf")), "/server_info is not SGLang's"),
        (lambda _: (200, "{}"), "it has no 'max_total_num_tokens'"),
        (lambda _: (200, json.dumps(INFO)), "/generate is not SGLang's"),
        (scripted(drops_salt=True), "drops 'cache_salt'"),
        (scripted(max_total_num_tokens=100), "too small"),
    ],
)
def test_an_unfit_server_is_named(answer, words):
    with endpoint(answer) as (url, _):
        result = invoke(url)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_a_redirect_is_not_followed():
    with endpoint(scripted()) as (other, seen), endpoint(lambda _: (307, "", other)) as (url, _):
        result = invoke(url)
    assert (result.exit_code, seen) == (2, [])
    assert f"redirects to {other}" in result.stderr


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("http://{}", [], "Check that the server is running"),
        ("{}", [], "Bad server URL"),
        ("http://{}x", [], "Bad server URL"),
        (f"http://user:{KEY}@{{}}", [], "password"),
        ("http://{}", ["--api-key", f"{KEY}\nmore"], "one line"),
        ("http://{}", ["--threshold", "nan"], "--threshold"),
        ("http://{}", ["--threshold", "-1"], "--threshold"),
    ],
)
def test_bad_arguments_and_a_server_that_is_down(url, options, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = invoke(url.format(f"127.0.0.1:{closed.getsockname()[1]}"), *options)
    assert result.exit_code == 2
    assert words in result.stderr


def test_ctrl_c_does_not_wait_for_a_server_that_hangs():
    asked, released = threading.Event(), threading.Event()

    def hang(body):
        if body is not None:
            asked.set()
            released.wait()
        return 200, json.dumps(INFO)

    program = f"from {verify.callback.__module__} import verify; verify()"
    with endpoint(hang) as (url, _), job(sys.executable, "-c", program, "--url", url) as command:
        try:
            assert asked.wait(120)
            command.process.send_signal(signal.SIGINT)
            assert command.process.wait(120) == 128 + signal.SIGINT
        finally:
            released.set()


def test_the_url_has_no_default():
    assert "Missing option '--url'" in CliRunner().invoke(verify).stderr


@given(
    page=st.sampled_from([1, 16, 64, 256]),
    chunk=st.sampled_from([-1, None, 128, 16384]),
    interval=st.sampled_from([16, 256, 1024]),
    pool=st.integers(512, 100_000),
    context=st.integers(512, 100_000),
    window=st.sampled_from([0, 128, 4096]),
)
def test_turns_fit_the_server_and_cross_its_boundaries_or_say_so(
    page, chunk, interval, pool, context, window
):
    longest = min(pool, context) - 6
    info = {"page_size": page, "chunked_prefill_size": chunk, "mamba_track_interval": interval}
    info |= {"max_total_num_tokens": pool, "max_req_input_len": longest}
    sizes = choose_sizes(Limits.of(info), window)
    turns = [turn for _, turn in write_script(sizes, seed=0)]

    ends = []
    for turn in turns:
        history = 0 if turn.parent is None else ends[turn.parent]
        ends.append(history + len(turn.tokens) + turn.reply_length)
    assert max(ends) < longest
    if not sizes.not_crossed:
        assert len(turns[0].tokens) > max(chunk or 0, window)
        assert min(turn.reply_length for turn in turns) > max(page, interval)
    assert longest < 50_000 or not sizes.not_crossed


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
