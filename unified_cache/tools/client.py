"""A small client for the native HTTP API of any SGLang server."""

import copy
import ipaddress
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import httpx

__all__ = ["Client", "ClientError", "Generation"]

_FLUSH_WAIT_SECONDS = 30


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
    """Safe to share between threads."""

    def __init__(self, url: str, api_key: str | None = None, *, timeout: float = 600) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"Bad server URL {url!r}: write it like http://127.0.0.1:30000.")
        self.url = url.rstrip("/")
        self._cache_salt: str | None = None
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=timeout,
            trust_env=not _is_loopback(parts.hostname),
            # With no idle connection there is none to close, and none for the server to drop.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def isolated(self) -> Self:
        """Return a client with a fresh cache salt: it starts cold, and flushes nobody's cache."""
        client = copy.copy(self)
        client._cache_salt = uuid.uuid4().hex
        return client

    def generate(
        self,
        input_ids: Sequence[int],
        max_new_tokens: int,
        *,
        logprobs: bool = False,
        cache_salt: str | None = None,
    ) -> Generation:
        """Decode greedily for exactly `max_new_tokens` tokens."""
        reply = self._generate(input_ids, max_new_tokens, cache_salt, return_logprob=logprobs)
        meta = reply["meta_info"]
        return Generation(
            output_ids=reply["output_ids"],
            logprobs=[entry[0] for entry in meta.get("output_token_logprobs", ())],
            cached_tokens=meta["cached_tokens"],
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
        logprobs = [entry[0] for entry in meta["input_token_logprobs"][1:]]
        return Generation(list(output_ids), logprobs, meta["cached_tokens"])

    def flush(self) -> None:
        """Empty the prefix cache, once the requests in flight have finished."""
        self._post("/flush_cache", params={"timeout": _FLUSH_WAIT_SECONDS})

    def _generate(
        self, input_ids: Sequence[int], max_new_tokens: int, cache_salt: str | None, **options: Any
    ) -> Any:
        sampling = {"temperature": 0, "max_new_tokens": max_new_tokens, "ignore_eos": True}
        body = {"input_ids": list(map(int, input_ids)), "sampling_params": sampling, **options}
        if salt := cache_salt or self._cache_salt:
            body["cache_salt"] = salt
        reply = self._post("/generate", json=body).json()
        finish = reply["meta_info"]["finish_reason"]
        if finish["type"] == "abort":
            raise ClientError(f"{self.url} aborted the request: {finish.get('message')}")
        return reply

    def _post(self, path: str, **request: Any) -> httpx.Response:
        try:
            response = self._http.post(self.url + path, **request)
        except httpx.HTTPError as error:
            raise ClientError(
                f"No answer from {self.url} ({error!r}). Check that the server is running."
            ) from error
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise ClientError(f"{self.url} refused the request. Give the server's API key.")
        if not response.is_success:
            raise ClientError(f"{self.url}{path} answered {response.status_code}: {response.text}")
        return response


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
