"""The names and calls that differ between SGLang's releases, in one form for all of them.

Each gives the release in which a form first appears. Later releases keep that form.
"""

from importlib import import_module

from sglang.srt.disaggregation import prefill

from support.capabilities import by_release, since

_SINCE_1_0_1 = since("1.0.1")

req_types = import_module(
    by_release(
        {"0.5.23": "sglang.srt.managers.schedule_batch", "1.0.1": "sglang.srt.managers.req_types"}
    )
)
"""The module with a request's finish reasons and media."""

request_logger = import_module(
    by_release(
        {
            "0.5.23": "sglang.srt.utils.request_logger",
            "1.0.1": "sglang.srt.observability.request_logger",
        }
    )
)

WINDOW_FLOOR = by_release({"0.5.23": "swa_evict_floor", "1.0.1": "window_evict_floor"})
"""The field of `req.kv` with the position below which a request frees no window slot."""


def page_tables(pool):
    """The object that maps a shared pool's virtual pages to physical ones."""
    return pool.ids if _SINCE_1_0_1 else pool


def physical_slots(pool, slots):
    """Where slots lie at present in a shared pool, which moves them about."""
    return (pool.ids.translate if _SINCE_1_0_1 else pool.translate_kv_loc)(slots).long()


def take_row(engine, req):
    """Give a request a row of the request table, and its working states."""
    if _SINCE_1_0_1:
        engine.cache.kv_storage().acquire([req])
    else:
        engine.rows.alloc([req])


def sendable_end(req, cache, end):
    """How far a prefill server may send a chunk that is not the prompt's last."""
    return prefill.clamp_kv_send_end(req, cache, end_idx=end) if _SINCE_1_0_1 else end


def enable_overlap(batch):
    """The batches of later releases have no such field."""
    if not _SINCE_1_0_1:
        batch.enable_overlap = True
