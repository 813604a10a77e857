"""SGLang's `file` back end, which stalls while a file named `stall` lies in its folder."""

import time
from pathlib import Path
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheFile


class StallingStore(HiCacheFile):
    def __init__(self, config: object, _: object) -> None:
        super().__init__(config)

    def __getattribute__(self, name: str) -> Any:
        if name in ("exists", "get", "set", "batch_exists_v2"):
            while Path(self.file_path, "stall").exists():
                time.sleep(0.01)
        return super().__getattribute__(name)
