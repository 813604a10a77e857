"""The run behind `demo --shrink`: a launch line cut down to a shrunk model, and its verdict."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from unified_cache.launch.line import Line
from unified_cache.names import BACKEND
from unified_cache.shrunk.config import Fields, ShrunkModel, shrink
from unified_cache.shrunk.server import HOST_TIER_FLAG, TYPED_VARIABLE, Kernels
from unified_cache.tools.client import Client
from unified_cache.tools.conversations import Lengths, PlayedTurn, Turn, play, write_turns
from unified_cache.tools.exactness import distance_from_cold_run

TURNS = 24
TOLERANCE = 1e-4
"""How far a logprob may lie from a cold run's, in float32."""
_TIMES_A_MISS = 4
"""In 16 bits, a hit may differ from its cold run by this many times what a miss does."""
_MOST_ROUNDING = 0.25
_USERS = 4
_STEP = 64
"""SGLang's kernels can save a state after every so many tokens."""
_COMPRESSED_PAGE = 256

# Each is for the whole model or for other machines, or would reach a service that is in use.
_LEFT_OUT = """
    --model-path --revision --load-format --model-loader-extra-config --json-model-override-args
    --quantization --quantization-param-path --tokenizer-path --chat-template --reasoning-parser
    --tool-call-parser --lora-paths --enable-lora --mem-fraction-static --context-length
    --hicache-size --host --port --api-key --admin-api-key --device --nnodes --node-rank
    --dist-init-addr --disaggregation-mode --disaggregation-decode-enable-radix-cache
    --kv-events-config --hicache-storage-backend --hicache-storage-backend-extra-config
    --file-storage-path --enable-trace --weight-cache-mode --weight-cache-socket --tool-server
    --log-requests-target --crash-dump-folder
"""
_NETWORK_OR_EXPORT = re.compile(
    r"-(ports?|addr|endpoints?|urls|grpc|ssl|sidecar|remote-instance|export)(-|$)"
)
_KERNEL_FLAGS = "--attention-backend", "--prefill-attention-backend", "--decode-attention-backend"
# Each needs 16 bits, or more than Triton.
_LEFT_OUT_WITH_TRITON = """
    --dtype --kv-cache-dtype --mamba-ssm-dtype --mamba-backend --linear-attn-backend
    --moe-runner-backend --moe-a2a-backend --sampling-backend --enable-torch-compile
"""
_EVICTIONS = "sglang:evicted_tokens_total", "sglang:unified_cache_eviction_age_seconds_count"
_DRAFT_PATH = "--speculative-draft-model-path"


@dataclass(frozen=True)
class Setup:
    model: ShrunkModel
    kernels: Kernels
    flags: list[str]
    changes: list[str]
    """The flags of the operator's line that were dropped, or cut to size."""
    step: int
    """How far apart resume points can be. The pools and the conversations are sized by it."""
    replicas: int
    env: Mapping[str, str]

    @classmethod
    def of(cls, config: Fields, line: Line, *, has_gpu: bool, sets_sizes: bool = True) -> Self:
        """Raises ValueError."""
        kernels = Kernels.TRITON if has_gpu else Kernels.INTERPRETED
        if has_gpu and {line.value_of(flag) for flag in _KERNEL_FLAGS} - {None, "triton"}:
            kernels = Kernels.INSTALLED
        model = shrink(
            config,
            ranks=_number(line, "--tp-size", "--tensor-parallel-size"),
            rounds=max(_number(line, "--pp-size", "--pipeline-parallel-size"), 1 + has_gpu),
            keeps_heads=kernels == Kernels.INSTALLED,
        )
        if model.has_stand_in and has_gpu:
            kernels = Kernels.TRITON
        page = _COMPRESSED_PAGE if model.is_compressed else _number(line, "--page-size")
        step = math.lcm(_STEP, page)

        unfit = [*_LEFT_OUT.split(), *filter(_NETWORK_OR_EXPORT.search, _names(line))]
        if kernels != Kernels.INSTALLED:
            unfit += [*_KERNEL_FLAGS, *_LEFT_OUT_WITH_TRITON.split()]
        if model.has_stand_in or line.has(_DRAFT_PATH):  # then there is no draft to run
            unfit += [name for name in _names(line) if name.startswith("--speculative")]
        kept = line.without(*unfit)
        changes = sorted(set(_names(line.without("--model-path"))) - set(_names(kept)))
        own = ["--radix-cache-backend", BACKEND, "--enable-metrics"]
        replicas = _number(line, "--attn-dp-size", "--dp-size", "--data-parallel-size")
        for flag, most in _limits(step, replicas, sets_sizes).items():
            if not kept.has(flag):
                own += [flag, str(most)]
            elif not (typed := kept.value_of(flag) or "").isdecimal() or int(typed) > most:
                kept = kept.plus(flag, str(most))
                changes.append(f"{flag} (now {most})")
        if sets_sizes and not kept.has("--swa-full-tokens-ratio"):
            own += ["--swa-full-tokens-ratio", "1" if model.is_compressed else "0.75"]
        if kept.has(HOST_TIER_FLAG) or kept.has("--enable-hicache"):
            own += [HOST_TIER_FLAG, "--hicache-ratio", "2"]
        env = {TYPED_VARIABLE: " ".join(_names(kept))}
        return cls(model, kernels, [*own, *kept.flags], changes, step, replicas, env)

    def turns(self, count: int = TURNS, seed: int = 0) -> list[Turn]:
        """Replies are short, since the interpreter is slowest at decoding."""
        step = self.step
        lengths = Lengths((step, 2 * step), (step // 2, step), (3, 10), turns=4)
        return write_turns(count, users=_USERS, seed=seed, lengths=lengths)


def _limits(step: int, replicas: int, sets_sizes: bool) -> Mapping[str, int]:
    """Prefills come in chunks, and the pools hold little more than the longest conversation."""
    sizes = {"--max-total-tokens": 8 * step, "--max-mamba-cache-size": 12 * replicas}
    return {
        "--chunked-prefill-size": 2 * step * replicas,  # SGLang divides these between replicas
        "--mamba-track-interval": step,
        "--max-running-requests": _USERS * replicas,
        **(sizes if sets_sizes else {}),
    }


def _names(line: Line) -> list[str]:
    return [group[0].partition("=")[0] for group in line.groups()]


def _number(line: Line, *flags: str) -> int:
    """The value of the flag that has these names, or 1."""
    for flag in flags:
        if (value := line.value_of(flag)) is not None:
            try:
                return max(int(value), 1)
            except ValueError:
                raise ValueError(f"Give {flag} as a whole number, not {value!r}.") from None
    return 1


@dataclass
class Run:
    """Plays turns against a server that has --enable-metrics, and holds each to a cold run."""

    client: Client
    late_hits: int = 0
    """Requests that hit, and were sent after the cache had begun to evict."""
    differences: list[tuple[bool, float]] = field(default_factory=list)
    """For each turn that has been checked: whether it hit, and its worst logprob's distance."""

    def play(self, turns: Sequence[Turn]) -> Iterator[PlayedTurn]:
        after_eviction: set[tuple[int, ...]] = set()

        def note(prompt: Sequence[int]) -> None:
            if self._has_evicted():
                after_eviction.add(tuple(prompt))

        for turn in play(self.client, turns, concurrency=2, logprobs=True, before_each=note):
            self.late_hits += bool(
                turn.reply.cached_tokens and tuple(turn.prompt) in after_eviction
            )
            yield turn

    def check(self, turn: PlayedTurn) -> float:
        distance = distance_from_cold_run(self.client, turn)
        self.differences.append((turn.reply.cached_tokens > 0, distance))
        return distance

    def tolerance(self, kernels: Kernels) -> float:
        if kernels != Kernels.INSTALLED:
            return TOLERANCE
        misses = (distance for is_hit, distance in self.differences if not is_hit)
        return min(max([TOLERANCE, *(_TIMES_A_MISS * each for each in misses)]), _MOST_ROUNDING)

    def _has_evicted(self) -> bool:
        return any(
            sample.value
            for family in text_string_to_metric_families(self.client.metrics())
            for sample in family.samples
            if sample.name in _EVICTIONS
        )
