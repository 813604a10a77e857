"""A scheduler in process whose cache exports its series."""

from contextlib import contextmanager

from prometheus_client import REGISTRY
from sglang.srt.runtime_context import get_parallel

from support.in_process.scheduler import serving


@contextmanager
def exporting(policy="lru", start=serving, **settings):
    before = set(REGISTRY._collector_to_names)
    try:
        with start(policy=policy, **{"shape": "swa+mamba"} | settings) as server:
            with get_parallel().override(tp_rank=0, pp_rank=0):
                server.engine.cache.init_metrics_collector()
            server.publish = server.engine.cache.monitor.metrics.publish
            yield server
    finally:
        for collector in set(REGISTRY._collector_to_names) - before:
            REGISTRY.unregister(collector)


def samples():
    return [sample for family in REGISTRY.collect() for sample in family.samples]


def read(name, **labels):
    return sum(
        sample.value
        for sample in samples()
        if sample.name == f"sglang:{name}" and labels.items() <= sample.labels.items()
    )
