"""An SGLang plugin that plants a fault in a server: hits restore another prefix's mamba state."""

import os
from pathlib import Path

_SWITCH = "STALE_STATE_SWITCH"


def environment(folder, switch):
    """The variables for a server that has the fault for as long as the file `switch` exists."""
    info = folder / "stale_state-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: stale_state\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\nstale_state = {__name__}:plant")
    paths = [folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), _SWITCH: str(switch)}


def plant():
    from unified_cache.cache.admit import Restorer

    stage, first_source = Restorer.stage_state, []

    def stage_stale(self, kv, *args):
        point = stage(self, kv, *args)
        if kv.mamba_cow_src_index is not None and Path(os.environ[_SWITCH]).exists():
            first_source[:] = first_source or [kv.mamba_cow_src_index]
            kv.mamba_cow_src_index = first_source[0]
        return point

    Restorer.stage_state = stage_stale
