"""SGLang's scheduler can follow one chunked prefill at a time, but 0.5.23 can admit a second.

On shared memory, a prompt's last chunk is cut short if there is no room for its output. Room and
chunk budget are then left for the next request, and if that is cut too, an assertion stops the
server. 1.0.1 makes the newcomer wait, and so does this hook.
"""

from sglang.srt.managers.schedule_policy import AddReqResult, PrefillAdder
from sglang.srt.plugins.hook_registry import HookType

from unified_cache.adapter.cache import Cache
from unified_cache.adapter.required_hooks import require_hook
from unified_cache.releases.objects import Adder, SglangObject


def admit_one_at_a_time() -> None:
    target = f"{PrefillAdder.__module__}.{PrefillAdder.__name__}._select_prefill_admission"
    risk = "two chunked prefills could stop the server. Remove --enable-unified-memory"
    require_hook(target, _after_selecting, HookType.AFTER, risk)


def _after_selecting(
    admission: SglangObject, adder: Adder, *_: object, has_chunked_req: bool = False, **__: object
) -> SglangObject:
    """Nothing has been allocated or loaded for the request yet."""
    if isinstance(admission, AddReqResult) or not isinstance(adder.tree_cache, Cache):
        return admission
    is_taken = has_chunked_req or adder.new_chunked_req is not None
    return AddReqResult.OTHER if is_taken and admission.is_chunked else admission
