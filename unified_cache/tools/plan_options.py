"""What click makes of the options of `unified-cache plan`."""

from pathlib import Path

from unified_cache.launch.line import Line
from unified_cache.tools.trace_options import TraceOptions

SET_BY_A_LAUNCH_LINE = (
    *("tp", "dtype", "kv_cache_dtype", "mamba_ssm_dtype", "mamba_radix_cache_strategy"),
    *("trust_remote_code", "page", "chunk"),
)


class PlanOptions(TraceOptions):
    model: str | None
    memory: int
    tp: int
    dtype: str
    kv_cache_dtype: str
    mamba_ssm_dtype: str | None
    mamba_radix_cache_strategy: str
    trust_remote_code: bool
    page: int
    chunk: int
    concurrency: int | None
    jobs: int
    minutes: int
    report: Path | None
    as_json: bool


def line_of(options: PlanOptions) -> Line:
    """What --model and the options beside it stand for, but for the mamba strategy."""
    if options["chunk"] % options["page"]:
        raise ValueError("SGLang needs --chunk to be a multiple of --page.")
    values = {
        "--model-path": options["model"],
        "--page-size": str(options["page"]),
        "--chunked-prefill-size": options["chunk"],
        "--tp-size": options["tp"],
        "--dtype": options["dtype"],
        "--kv-cache-dtype": options["kv_cache_dtype"],
        "--mamba-ssm-dtype": options["mamba_ssm_dtype"],
    }
    words = [
        str(word) for pair in values.items() if pair[1] not in (1, "auto", None) for word in pair
    ]
    return Line((*words, *["--trust-remote-code"] * options["trust_remote_code"]))


def with_strategy(line: Line, options: PlanOptions) -> Line:
    strategy = options["mamba_radix_cache_strategy"]
    if strategy == "no_buffer" and options["page"] != 1:
        raise ValueError("the no_buffer strategy needs page 1. Use that, or another strategy.")
    overlap = ["--disable-overlap-schedule"] * (strategy == "no_buffer")
    return line.plus("--mamba-radix-cache-strategy", strategy, *overlap)
