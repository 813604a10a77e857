"""A small client for the native HTTP API of any SGLang server."""

import copy
import ipaddress
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import httpx

__all__ = ["Client", "ClientError", "Generation"]

_FLUSH_WAIT_SECONDS = 30
_CONNECT_SECONDS = 10
_QUOTED_CHARACTERS = 400

Query = dict[str, float] | None


class ClientError(RuntimeError):
    """The server could not be reached, or refused a request."""


@dataclass(frozen=True)
class Generation:
    output_ids: list[int]
    logprobs: list[float]
    """One for each output token; empty unless asked for."""
    cached_tokens: int
    """How many prompt tokens came from the prefix cache."""
    verify_steps: int = 0
    """How many drafts the server checked, if it decodes speculatively."""


class Client:
    """Safe to share between threads. It follows no redirect, so the key goes to `url` alone."""

    def __init__(self, url: str, api_key: str | None = None, *, timeout: float = 600) -> None:
        host = _host_of(url)
        self.url = url.rstrip("/")
        self._api_key = (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise ValueError("The API key must be one line of printable ASCII characters.")
        self._cache_salt: str | None = None
        self._temperature = 0
        self._routing: dict[str, int] = {}
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else {},
            follow_redirects=False,
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            trust_env=not _is_loopback(host),
            # Keeping no idle connections means that a client never has to be closed.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def isolated(self) -> Self:
        """Return a client with a fresh cache salt: it starts cold, and flushes nobody's cache."""
        return self._but(_cache_salt=uuid.uuid4().hex)

    def sampling(self) -> Self:
        """Return a client that draws tokens from the model's own distribution."""
        return self._but(_temperature=1)

    def on_rank(self, rank: int) -> Self:
        """Return a client whose requests all go to one data-parallel rank, and so to one cache."""
        return self._but(_routing={"routed_dp_rank": rank})

    def _but(self, **fields: object) -> Self:
        client = copy.copy(self)
        vars(client).update(fields)
        return client

    def server_info(self) -> dict[str, Any]:
        """The server's settings. They may include its API keys, so never show them whole."""
        response = self._send("GET", "/server_info")
        with self.expecting_sglang("/server_info"):
            return {**response.json()}

    def metrics(self) -> str:
        """The text of /metrics, which needs --enable-metrics."""
        return self._send("GET", "/metrics").text

    def generate(
        self,
        input_ids: Sequence[int],
        max_new_tokens: int,
        *,
        logprobs: bool = False,
        cache_salt: str | None = None,
    ) -> Generation:
        """Decode exactly `max_new_tokens` tokens: greedily, unless this client is `sampling`."""
        reply = self._generate(input_ids, max_new_tokens, cache_salt, return_logprob=logprobs)
        with self.expecting_sglang("/generate"):
            meta = reply["meta_info"]
            return Generation(
                output_ids=list(reply["output_ids"]),
                logprobs=[entry[0] for entry in meta["output_token_logprobs"]] if logprobs else [],
                cached_tokens=int(meta["cached_tokens"]),
                verify_steps=meta.get("spec_verify_ct", 0),
            )

    def score(
        self, input_ids: Sequence[int], output_ids: Sequence[int], *, cache_salt: str | None = None
    ) -> Generation:
        """Prefill a prompt and a given output together, and return that output's logprobs."""
        meta = self._generate(
            [*input_ids, *output_ids],
            0,
            cache_salt,
            return_logprob=True,
            logprob_start_len=len(input_ids) - 1,  # the first token in range gets no logprob
        )["meta_info"]
        with self.expecting_sglang("/generate"):
            logprobs = [entry[0] for entry in meta["input_token_logprobs"][1:]]
            return Generation(list(output_ids), logprobs, int(meta["cached_tokens"]))

    def flush(self) -> None:
        """Empty the prefix cache, once the requests in flight have finished."""
        self._post("/flush_cache", params={"timeout": _FLUSH_WAIT_SECONDS})

    @contextmanager
    def expecting_sglang(self, path: str) -> Iterator[None]:
        """Turn an error in reading the server's answer from `path` into a ClientError."""
        try:
            yield
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else "it has another form"
            raise ClientError(
                f"The answer from {self.url}{path} is not SGLang's: {cause}."
            ) from error

    def _generate(
        self, input_ids: Sequence[int], max_new_tokens: int, cache_salt: str | None, **options: int
    ) -> Any:
        sampling = {
            "temperature": self._temperature,
            "max_new_tokens": max_new_tokens,
            "ignore_eos": True,
        }
        body = {"input_ids": list(map(int, input_ids)), "sampling_params": sampling, **options}
        if salt := cache_salt or self._cache_salt:
            body["cache_salt"] = salt
        response = self._post("/generate", json=body | self._routing)
        with self.expecting_sglang("/generate"):
            reply = response.json()
            finish = reply["meta_info"]["finish_reason"]
            if finish["type"] == "abort":
                message = self.quote(finish.get("message"))
                raise ClientError(f"{self.url} aborted the request: {message}")
        return reply

    def _post(self, path: str, json: object = None, params: Query = None) -> httpx.Response:
        return self._send("POST", path, json, params)

    def _send(
        self, method: str, path: str, json: object = None, params: Query = None
    ) -> httpx.Response:
        try:
            response = self._http.request(method, self.url + path, json=json, params=params)
        except httpx.HTTPError as error:
            raise ClientError(
                f"No answer from {self.url} ({self.quote(repr(error))}). "
                "Check that the server is running."
            ) from error
        if response.is_success:
            return response
        status = response.status_code
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            refused = "the API key" if self._api_key else "the request"
            raise ClientError(
                f"{self.url} refused {refused} ({status}). Give the server's API key."
            )
        if response.has_redirect_location:
            raise ClientError(
                f"{self.url}{path} redirects to {self.quote(response.headers['location'])}. "
                "Redirects are not followed: give the server's own URL."
            )
        if status in (httpx.codes.NOT_FOUND, httpx.codes.METHOD_NOT_ALLOWED):
            raise ClientError(
                f"{self.url}{path} answered {status}, so this is not SGLang's native API. "
                "Give the server's root URL, without /v1."
            )
        raise ClientError(f"{self.url}{path} answered {status}: {self.quote(response.text)}")

    def quote(self, said: object) -> str:
        """Make the server's words fit to print: short, on one line, and without the key."""
        text = str(said).replace(self._api_key, "[API key]") if self._api_key else str(said)
        return "".join(c if c.isprintable() else " " for c in text[:_QUOTED_CHARACTERS])


def _host_of(url: str) -> str:
    # A user name, query or fragment may hold a secret, and error messages quote the URL.
    if set(url) & set("@?#"):
        raise ValueError("Bad server URL: leave out any user name, password, query or fragment.")
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            httpx.URL(url).host.encode("idna")
            return parts.hostname
    except (ValueError, httpx.InvalidURL):
        pass
    raise ValueError(f"Bad server URL {url!r}: write it like http://127.0.0.1:30000.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
