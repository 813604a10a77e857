"""The little of GitHub's REST API that the commands need."""

import json
import re
import urllib.request
from collections.abc import Iterator
from email.message import Message
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit

from ci.commands import quote

_TIMEOUT_SECONDS = 30
_NEXT_PAGE = re.compile(r'<([^>]*)>;\s*rel="next"')


class ApiError(Exception):
    """GitHub could not be reached, or said no."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """urllib would take the token along to any host."""


class GitHub:
    """One repository. Paths are relative to it, and the token goes to `api_url` alone."""

    def __init__(self, api_url: str, repository: str, token: str) -> None:
        address = urlsplit(api_url)
        if address.scheme != "https" and (address.scheme, address.hostname) != (
            "http",
            "127.0.0.1",
        ):
            raise ApiError("The API's address must begin with https://, or be on 127.0.0.1.")
        self._api = api_url.rstrip("/") + "/"
        self._repository = f"{self._api}repos/{repository}/"
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._headers = {
            "Accept": "application/vnd.github+json",
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/json",
            "X-GitHub-Api-Version": "2022-11-28",
        }

    def get(self, path: str, **query: str) -> Any:
        return self._send("GET", self._url(path, query))[0]

    def find(self, path: str, **query: str) -> Any:
        """Like `get`, but None if there is no such thing."""
        try:
            return self.get(path, **query)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def each(self, path: str, key: str, **query: str) -> Iterator[Any]:
        """The items under `key`, of every page."""
        url = self._url(path, {**query, "per_page": "100"})
        while True:
            page, headers = self._send("GET", url)
            yield from page[key]
            if not (link := _NEXT_PAGE.search(headers.get("Link", ""))):
                return
            url = link[1]
            if not url.startswith(self._api):
                raise ApiError(f"The next page of `{path}` is not at the API's address.")

    def post(self, path: str, **body: Any) -> None:
        self._send("POST", self._url(path, {}), json.dumps(body).encode())

    def _url(self, path: str, query: dict[str, str]) -> str:
        return self._repository + path + (f"?{urlencode(query)}" if query else "")

    def _send(self, method: str, url: str, body: bytes | None = None) -> tuple[Any, Message]:
        request = urllib.request.Request(url, body, self._headers, method=method)
        what = quote(f"{method} {urlsplit(url).path}")
        try:
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.loads(response.read() or "null"), response.headers
        except HTTPError as error:
            with error:
                said = f"GitHub answered {what} with {error.code}: {quote(_message(error))}."
            raise ApiError(said, error.code) from None
        except (OSError, HTTPException, ValueError) as error:
            raise ApiError(f"GitHub gave no usable answer to {what}: {quote(error)}.") from None


def _message(error: HTTPError) -> str:
    try:
        return str(json.load(error)["message"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        return error.reason
