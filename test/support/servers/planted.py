"""An SGLang plugin that plants a fault in a server, for as long as a file names it."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

STALE_STATE = "a hit restores another prefix's state"
SKIPPED_STATE = "a hit restores no state"
STALE_WINDOW = "a load from the host leaves the window's slots as they were"
LOST_SIDECAR = "a load from the host leaves out the pools that go with the KV"
EARLY_UNLOCK = "a slot may be reused before its copy to the host has ended"
UNEVEN_WINDOWS = "decode sees one token less of a window, as in SGLang's Triton attention"
EARLY_READ = "a forward pass does not wait for its load from the host"
_SWITCH = "PLANTED_FAULT_SWITCH"


class Faults:
    def __init__(self, folder, env=os.environ):
        info = folder / "planted-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\nplanted = {__name__}:plant")
        self._switch = folder / "switch"
        self._switch.touch()
        paths = filter(None, [env.get("PYTHONPATH"), folder, Path(__file__).parents[2]])
        self.env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), _SWITCH: str(self._switch)}
        """The variables for the server."""

    @contextmanager
    def planted(self, fault):
        self._switch.write_text(fault)
        try:
            yield
        finally:
            self._switch.write_text("")


def _fault():
    return Path(os.environ[_SWITCH]).read_text()


def plant():
    from sglang.srt.managers.cache_controller import LayerDoneCounter
    from sglang.srt.mem_cache.hicache_storage import PoolName
    from sglang.srt.mem_cache.l2_transfer import L2TransferEngine

    from unified_cache.cache.admit import Restorer
    from unified_cache.host.transfers import Transfers

    stage, first_source = Restorer.stage_state, []

    def stage_wrongly(self, kv, *args):
        point = stage(self, kv, *args)
        if kv.mamba_cow_src_index is not None and _fault() == STALE_STATE:
            first_source[:] = first_source or [kv.mamba_cow_src_index]
            kv.mamba_cow_src_index = first_source[0]
        elif _fault() == SKIPPED_STATE:  # a recycled slot could have the right one by chance
            kv.mamba_cow_src_index, kv.mamba_needs_clear = None, True
        return point

    load, submit, left_out = Transfers.load, L2TransferEngine.submit_host_to_device, []

    def load_less(self, *args):
        sidecars = [spec.pool_name for spec in self._host.sidecars]
        names = {STALE_WINDOW: [PoolName.SWA], LOST_SIDECAR: sidecars[-1:]}.get(_fault(), [])
        left_out[:] = [self._host.group.get_entry(name).host_pool for name in names]
        return load(self, *args)

    def submit_less(self, transfers, **options):
        kept = [each for each in transfers if not any(each.host_pool is it for it in left_out)]
        return submit(self, kept, **options)

    guard = Transfers.guard_write_backs

    def guard_less(self):
        if _fault() != EARLY_UNLOCK:
            return guard(self)
        self._controller.start_writing()

    wait = LayerDoneCounter.wait_until
    LayerDoneCounter.wait_until = lambda *args: _fault() == EARLY_READ or wait(*args)

    if attention := sys.modules.get("sglang.srt.layers.attention.triton_backend"):
        evened = attention.TritonAttnBackend.init_forward_metadata

        def plan(*args):
            return (evened.__wrapped__ if _fault() == UNEVEN_WINDOWS else evened)(*args)

        attention.TritonAttnBackend.init_forward_metadata = plan

    Restorer.stage_state, Transfers.load = stage_wrongly, load_less
    L2TransferEngine.submit_host_to_device = submit_less
    Transfers.guard_write_backs = guard_less
