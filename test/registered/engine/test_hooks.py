"""Start-up notices an SGLang that lacks the target of any one hook."""

import logging
import sys
from pkgutil import resolve_name
from types import ModuleType

import pytest
from sglang.srt import runtime_context
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import serving
from unified_cache import plugin, releases
from unified_cache.engine import hooks, patching
from unified_cache.names import BACKEND
from unified_cache.releases import preflight
from unified_cache.settings import StartupError
from unified_cache.startup import process

register_cpu_ci(est_time=10, suite="unit")

JOBS = hooks.of_release(releases.installed())
TARGETS = [(name, target) for name, job in JOBS.items() for target in job.wrappers]
# No server could run with all of these, but each makes some hook needed.
NEEDS_EVERY_HOOK = {
    "tokenizer_worker_num": 2,
    "enable_dynamic_chunking": True,
    "disaggregation_mode": "decode",
    "enable_unified_memory": True,
    "enable_hierarchical_cache": True,
    "speculative_algorithm": "EAGLE",
}
# With a host tier, a required hook wraps the same method in a subclass.
OPTIONAL_WITH = {"compaction of shared memory": {"enable_hierarchical_cache": False}}


@pytest.fixture
def start(monkeypatch):
    """Starts a process as far as its weights, and returns each target and wrapper to install."""
    plugin.register()
    HookRegistry.apply_hooks()
    before, wrapped = runtime_context.snapshot_context(), []
    monkeypatch.setattr(hooks, "wrap_once", lambda *hook: wrapped.append(hook))
    monkeypatch.setattr(process, "_prepared", set())
    monkeypatch.setenv("UNIFIED_CACHE_TENANT_KEY", "key")

    def start(role, explain="1", **flags):
        monkeypatch.setenv("UNIFIED_CACHE_EXPLAIN", explain)
        fields = {"model_path": "dummy", "radix_cache_backend": BACKEND} | flags
        runtime_context.publish(ServerArgs(**fields), role=role)
        if role == "scheduler" and fields["radix_cache_backend"]:
            process.confirm_scheduler(releases.installed())
        return wrapped

    yield start
    runtime_context.restore_context(before)


def remove(target, monkeypatch):
    path, _, name = f"sglang.srt.{target}".removesuffix(".__init__").rpartition(".")
    owner = resolve_name(path)
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            monkeypatch.delattr(holder, name)


def test_a_launch_that_needs_every_hook_gets_each(start):
    start("tokenizer", **NEEDS_EVERY_HOOK)
    every = {hook for job in JOBS.values() for hook in job.wrappers.items()}
    assert set(start("scheduler", **NEEDS_EVERY_HOOK)) == every


@pytest.mark.parametrize(("name", "target"), TARGETS)
def test_a_missing_target_is_noticed_at_start_up(start, monkeypatch, caplog, name, target):
    required = (job for job in JOBS.values() if job.is_required and target in job.wrappers)
    job = next(required, JOBS[name])
    remove(target, monkeypatch)
    if job.is_required:
        with pytest.raises(StartupError) as error:
            start(job.process, **NEEDS_EVERY_HOOK)
        message = str(error.value)
    else:
        with caplog.at_level(logging.WARNING):
            wrapped = start(job.process, **NEEDS_EVERY_HOOK | OPTIONAL_WITH.get(name, {}))
        assert not set(wrapped) & job.wrappers.items()
        message = caplog.text
    assert f"lacks sglang.srt.{target} " in message
    assert job.if_missing in message


def test_a_scheduler_is_refused_where_sglang_passes_the_error_on(start, monkeypatch):
    """SGLang's handler begins after `publish`. An error in there hangs a data-parallel launch."""
    remove(*JOBS["salts of embeddings"].wrappers, monkeypatch)
    server_args = ServerArgs(model_path="dummy", radix_cache_backend=BACKEND)
    runtime_context.publish(server_args, role="scheduler")
    with pytest.raises(StartupError, match="tenants would share hits"):
        preflight.before_loading(pytest.fail, None)


def test_a_module_that_fails_to_import_is_reported_with_its_error(start, monkeypatch):
    module = "sglang.srt.managers.scheduler_components.dynamic_chunk_sizer"
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StartupError, match=f"import of {module} halted"):
        start("scheduler", enable_dynamic_chunking=True)


def test_a_hook_that_the_launch_does_not_need_may_be_missing(start, monkeypatch, caplog):
    remove(*JOBS["trial prefills"].wrappers, monkeypatch)
    with caplog.at_level(logging.WARNING):
        assert start("scheduler", explain="0")
    assert "lacks" not in caplog.text


def test_a_launch_with_another_cache_gets_no_hook(start):
    assert start("scheduler", radix_cache_backend=None) == []


def test_a_scheduler_that_never_installed_the_hooks_is_refused(monkeypatch):
    monkeypatch.setattr(process, "_prepared", set())
    monkeypatch.setattr(runtime_context, "publish_role", lambda: "scheduler")
    with pytest.raises(StartupError, match="did not run our hook on"), serving(policy=None):
        pass


@pytest.mark.parametrize("name", JOBS)
def test_each_wrapper_exists(name):
    for wrapper in JOBS[name].wrappers.values():
        assert callable(resolve_name(f"unified_cache.{wrapper}"))


def test_a_wrapper_goes_around_another_plugins_and_reaches_importers(monkeypatch):
    owner, importer = ModuleType("sglang.owner"), ModuleType("sglang.importer")
    owner.call = importer.call = lambda: "SGLang's"
    for module in owner, importer:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(HookRegistry, "_hooks", type(HookRegistry._hooks)(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    HookRegistry.register("sglang.owner.call", lambda result: f"{result}, theirs")
    HookRegistry.apply_hooks()
    patching.wrap_everywhere("sglang.owner.call", lambda call: lambda: f"{call()}, ours")
    assert owner.call() == importer.call() == "SGLang's, theirs, ours"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
