"""What click makes of the options of `unified-cache plan`."""

from pathlib import Path

from unified_cache.tools.trace_options import TraceOptions


class PlanOptions(TraceOptions):
    model: str
    memory: int
    tp: int
    dtype: str
    kv_cache_dtype: str
    mamba_ssm_dtype: str | None
    mamba_radix_cache_strategy: str
    trust_remote_code: bool
    page: int
    chunk: int
    concurrency: int
    jobs: int
    minutes: int
    report: Path | None
    as_json: bool
