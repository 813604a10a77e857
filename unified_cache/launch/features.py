"""The features that bear on the cache, and how each has been tested with it."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_context

from unified_cache.core.policies import POLICIES
from unified_cache.cpu.exact import ARCHITECTURE
from unified_cache.engine.flags import flag_of, policy_name
from unified_cache.launch.line import Line
from unified_cache.replay.settings import shape_of
from unified_cache.sizing.budget import has_plain_pools
from unified_cache.sizing.rule import Sizes
from unified_cache.storage.client import TESTED

SERVER, IN_PROCESS, UNTESTED = "server", "in process", "untested"

_AMD = re.compile(r"(?<![a-z])(aiter|rocm|wave\b|(hip|hsa|rocr|rccl)_)|/dev/kfd", re.IGNORECASE)
_OTHERS = re.compile(r"\b(ascend|intel_xpu|mlu)\b")
# Flags whose values people choose freely.
_NAMES = re.compile(r"(model|path|name|key|dir|template)$")

# Settings that are off by default. A release may lack one.
SWITCHES = {
    "enable_unified_memory": SERVER,
    "enable_metrics": SERVER,
    "kv_events_config": SERVER,
    "enable_streaming_session": SERVER,
    "enable_session_radix_cache": SERVER,
    "enable_priority_scheduling": SERVER,
    "disaggregation_decode_enable_radix_cache": SERVER,
    "enable_lora": IN_PROCESS,
    "strip_thinking_cache": IN_PROCESS,
    "enable_linear_replayssm": IN_PROCESS,
    "enable_linear_replayssm_spec": IN_PROCESS,
    "enable_decoder_swa_bounded_replay": IN_PROCESS,
    "enable_pd_role_switch": IN_PROCESS,
    "disable_radix_cache": IN_PROCESS,
    "enable_encoder_swa_bounded_replay": UNTESTED,
    "enable_hisparse": UNTESTED,
    "enable_pdmux": UNTESTED,
    "enable_two_batch_overlap": UNTESTED,
    "enable_prefill_cp": UNTESTED,
    "enable_dynamic_chunking": UNTESTED,
    "enable_deterministic_inference": UNTESTED,
    "disaggregation_decode_enable_offload_kvcache": UNTESTED,
    "dllm_algorithm": UNTESTED,
}

# The architectures that the tests serve shrunk.
_STAND_IN = " and with a stand-in forward pass"
FAMILIES = {
    "GptOssForCausalLM": ("gpt-oss", ""),
    "Gemma4ForConditionalGeneration": ("Gemma 4", ""),
    "MiMoV2FlashForCausalLM": ("MiMo-V2-Flash", ""),
    "NemotronHForCausalLM": ("Nemotron-3", ""),
    "Qwen3_5MoeForConditionalGeneration": ("Qwen3.5", ""),
    "Qwen3_5ForConditionalGeneration": ("Qwen3.5", ""),
    "KimiK3ForConditionalGeneration": ("Kimi-K3", ""),
    "DeepseekV32ForCausalLM": ("DeepSeek V3.2", _STAND_IN),
    "DeepseekV4ForCausalLM": ("DeepSeek V4", _STAND_IN),
    "Qwen3ForCausalLM": ("Qwen3", ""),
}


class Feature(NamedTuple):
    name: str
    evidence: str
    """How it has been tested: `SERVER`, `IN_PROCESS` or `UNTESTED`."""


_Row = tuple[object, str, str]
"""Whether it is in use, and then a `Feature`."""


def other_hardware(line: Line) -> str | None:
    """What the line is for, if a sign in it or the installed torch says that is no NVIDIA GPU."""
    settings = (group for group in line.groups() if not _NAMES.search(group[0].partition("=")[0]))
    words = " ".join(chain(line.command, *settings))
    if torch.version.hip or _AMD.search(words):
        return "AMD GPUs"
    is_other = line.value_of("--device") not in (None, "cuda", "cpu") or _OTHERS.search(words)
    return "hardware other than NVIDIA's" if is_other else None


def features_in_use(configurator: KVCacheConfigurator, slot_bytes: Sizes) -> list[Feature]:
    settings = get_context().resolved_server_args_dict()
    rows = (
        *_of_the_model(configurator, slot_bytes),
        *_of_scheduling(configurator, slot_bytes),
        *_of_tiers(),
        *((settings.get(name), flag_of(name), how) for name, how in SWITCHES.items()),
    )
    return [Feature(name, evidence) for in_use, name, evidence in rows if in_use]


def _of_the_model(configurator: KVCacheConfigurator, slot_bytes: Sizes) -> Iterator[_Row]:
    model, is_plain = configurator.model_config, has_plain_pools(configurator)
    full, window, state = slot_bytes
    architecture = model.hf_config.architectures[0]
    family, how = FAMILIES.get(architecture, ("", ""))
    yield family, f"{family}, shrunk{how}", SERVER
    is_known = family or architecture == ARCHITECTURE
    yield not is_known, "this architecture (try `unified-cache demo --shrink`)", UNTESTED
    yield full, "full attention", SERVER
    yield full and window, "sliding windows", SERVER
    yield not full, "sliding windows alone", IN_PROCESS
    yield state, "recurrent states", SERVER
    yield configurator.use_mla_backend and is_plain, "latent KV (MLA)", SERVER
    yield is_deepseek_dsa(model.hf_config), "sparse attention's index (DSA)", SERVER
    yield not is_plain, "compressed KV", SERVER
    yield configurator.kv_cache_dtype.itemsize < 2, "quantized KV", UNTESTED
    yield model.is_multimodal, "images and other media", IN_PROCESS


def _of_scheduling(configurator: KVCacheConfigurator, slot_bytes: Sizes) -> Iterator[_Row]:
    setting = get_context().config_leaf
    yield setting("tp_size") > 1, "tensor parallelism", SERVER
    yield setting("pp_size") > 1, "pipeline parallelism", SERVER
    yield setting("attn_dp_size") > 1, "DP attention", SERVER
    yield setting("dp_size") > 1, "data-parallel replicas", UNTESTED
    yield max(setting("attn_cp_size"), setting("dcp_size")) > 1, "context parallelism", UNTESTED
    yield setting("disaggregation_mode") != "null", "prefill/decode disaggregation", SERVER
    if algorithm := setting("speculative_algorithm"):
        is_chain = algorithm == "EAGLE" and setting("speculative_eagle_topk") == 1
        yield is_chain, "EAGLE or MTP with top-k 1", SERVER
        yield not is_chain, "speculation other than EAGLE or MTP with top-k 1", UNTESTED
    is_tested = shape_of(slot_bytes) == "mamba"
    yield setting("enable_mixed_chunk"), "--enable-mixed-chunk", SERVER if is_tested else UNTESTED
    policy, schedule = policy_name(setting("radix_eviction_policy")), setting("schedule_policy")
    evidence = IN_PROCESS if policy in POLICIES else UNTESTED
    yield policy != "adaptive", f"the eviction policy {policy}", evidence
    evidence = UNTESTED if schedule == "priority" else IN_PROCESS  # SGLang only lists that one
    yield schedule != "fcfs", f"--schedule-policy {schedule}", evidence


def _of_tiers() -> Iterator[_Row]:
    setting = get_context().config_leaf
    backs_up = setting("disaggregation_decode_retraction_backup") == "host_pool"
    yield backs_up, "retraction to the host", SERVER
    if not setting("enable_hierarchical_cache"):
        return
    writes, store = setting("hicache_write_policy"), setting("hicache_storage_backend")
    is_selective = writes == "write_through_selective"
    yield True, f"the host tier with {writes}", IN_PROCESS if is_selective else SERVER
    yield setting("enable_unified_memory"), "the host tier behind shared memory", SERVER
    yield store, f"the storage back end {store}", SERVER if store in TESTED else UNTESTED
    yield store and writes != "write_through", f"storage with {writes}", IN_PROCESS
    is_split = setting("disaggregation_mode") != "null"
    yield store and is_split, "storage with disaggregation", UNTESTED
