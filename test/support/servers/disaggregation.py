"""A prefill server and a decode server that answer as one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

from unified_cache.cpu.ports import free_port
from unified_cache.cpu.server import CpuServer
from unified_cache.tools.client import Client

ADMIN_KEY = "admin"  # SGLang 1.0.1 switches roles only for a caller that has one


class Pair(Client):
    """Does a router's part: sends each request to both servers, and returns the decoder's reply."""

    def __init__(self, prefill, decode, bootstrap_port):
        super().__init__(decode.url, timeout=120)
        self.prefill, self.decode = prefill, decode
        self._first = Client(prefill.url, timeout=120)
        self._meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": bootstrap_port}
        self._rooms = count(1)

    def flush_prefill(self):
        self._first.flush()

    def _post(self, path, **request):
        if path == "/generate":
            request["json"] |= {**self._meeting, "bootstrap_room": next(self._rooms)}
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(self._first._post, path, **request)
            reply = super()._post(path, **request)
            first.result()
        return reply


@contextmanager
def disaggregated(
    model, flags, *, prefill=(), decode=(), env=None, decode_env=None, switches=False
):
    """If the decode server `switches`, it starts as a prefill server."""
    port = free_port()
    flags = [*flags, "--disaggregation-bootstrap-port", port, "--disaggregation-mode"]
    with ExitStack() as stack:

        def start(role, more_flags, more_env):
            return stack.enter_context(
                CpuServer(model, [*flags, role, *more_flags], env=(env or {}) | more_env)
            )

        first = start("prefill", prefill, {})
        if switches:
            own = "--disaggregation-bootstrap-port", free_port(), "--admin-api-key", ADMIN_KEY
            second = start("prefill", [*decode, *own], decode_env or {})
            switch = {"new_role": "decode", "decode_cuda_graph_memory_gb": 0}
            Client(second.url, ADMIN_KEY)._post("/pd_role_switch", json=switch)
        else:
            second = start("decode", decode, decode_env or {})
        yield Pair(first, second, port)
