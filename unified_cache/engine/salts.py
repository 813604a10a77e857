"""Carries a request's `cache_salt` to the cache, on the routes where SGLang drops it.

Every route ends in `TokenizerManager.generate_request`, where the salt is read from the body that
the client sent. An embedding request has no field for it, so there it travels to the scheduler in
the sampling parameters, which such a request does not use.
"""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar, copy_context
from copy import copy
from typing import Any

from starlette.requests import Request

from unified_cache.engine import hooks

FIELD = "cache_salt"
_PARAMETER = "unified_cache_salt"
_FORMS = "multipart/form-data", "application/x-www-form-urlencoded"
_grpc_body: ContextVar[bytes] = ContextVar("grpc_body", default=b"{}")


async def read_from_body(
    generate: Callable[..., AsyncGenerator[object, None]],
    manager: object,
    obj: Any,
    request: object = None,
) -> AsyncGenerator[object, None]:
    """`obj` is SGLang's `GenerateReqInput`, or its `EmbeddingReqInput`, which lacks the field."""
    if not getattr(obj, FIELD, None) and (salt := await _salt_in(request)):
        if hasattr(obj, FIELD):
            obj.cache_salt = salt
        else:
            given, more = obj.sampling_params or {}, {"custom_params": {_PARAMETER: salt}}
            is_list = isinstance(given, list)
            obj.sampling_params = [each | more for each in given] if is_list else given | more
    async with aclosing(generate(manager, obj, request)) as replies:
        async for reply in replies:
            yield reply


async def _salt_in(request: object) -> str | None:
    """Starlette keeps the body. SGLang may have dropped its parsed form, which can be large."""
    if not isinstance(request, Request):
        salt = json.loads(_grpc_body.get()).get(FIELD)
    elif request.headers.get("content-type", "").lower().startswith(_FORMS):
        salt = (await request.form()).get(FIELD)
    elif request.method == "GET" or FIELD.encode() not in await request.body():
        salt = None
    else:
        salt = (await request.json()).get(FIELD)
    if not isinstance(salt, str | None):
        raise ValueError(f"{FIELD} must be one string on this route.")
    return salt


def keep_body(
    submit: Callable[..., None], handle: object, *, json_body: bytes, **options: object
) -> None:
    """The task that serves a gRPC call inherits the context in which it is submitted."""
    context = copy_context()
    context.run(_grpc_body.set, json_body)
    context.run(submit, handle, json_body=json_body, **options)


def tell_workers(
    write: Callable[..., object], ports: object, server_args: object, info: dict[str, object]
) -> object:
    return write(ports, server_args, _WorkerInfo(info))


class _WorkerInfo(dict[str, object]):
    """SGLang 0.5.23 loads no plugin in a tokenizer worker, but each one unpickles this."""

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object]]:
        return _start_worker, (dict(self),)


def _start_worker(info: dict[str, object]) -> dict[str, object]:
    hooks.install(hooks.TABLE[job] for job in ("salts", "hints in the body"))
    return info


def give_to_request(build: Callable[..., None], *args: Any, **fields: Any) -> None:
    """`args` are the request, its id, its text, its tokens and its sampling parameters."""
    sampling = args[4] if len(args) > 4 else None
    carried = getattr(sampling, "custom_params", None)
    # Only an embedding request is built without the field.
    if FIELD not in fields and isinstance(carried, dict) and _PARAMETER in carried:
        plain = copy(args[4])  # a pipeline stage passes the original on to the next
        plain.custom_params, fields[FIELD] = None, str(carried[_PARAMETER])
        args = (*args[:4], plain, *args[5:])
    build(*args, **fields)
