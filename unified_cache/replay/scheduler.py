"""SGLang's scheduling loop without a model: its admission, its allocations and its calls."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.scheduler_components.batch_result_processor import (
    SchedulerBatchResultProcessor,
)
from sglang.srt.mem_cache import allocation, common
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec, get_schedule, mamba_track_grid
from sglang.srt.sampling.sampling_params import SamplingParams
from torch import Tensor

from unified_cache.engine.objects import Adder, Batch, Req, TreeCache
from unified_cache.replay.engine import MODEL_CONFIG, VOCABULARY, Engine
from unified_cache.replay.outcome import StoppedError
from unified_cache.replay.release import release

Wrapper = Callable[[str, Callable[..., object]], Callable[..., object]]
"""Given the name of a method of the cache and the method, returns what to call in its place."""

DECODE_STEPS = 128


class Request:
    """A request whose output is known beforehand. `req` is SGLang's object for it."""

    def __init__(
        self, number: int, prompt: Iterable[int], output: Iterable[int], **fields: object
    ) -> None:
        self.number = number
        self.prompt, self.output = array("q", prompt), array("q", output)
        self.hit: int | None = None
        """How many prompt tokens were cached when it was first admitted."""
        sampling = SamplingParams(max_new_tokens=len(self.output), ignore_eos=True)
        sampling.normalize(None)
        self.req = release().req_class(
            str(number), "", self.prompt, sampling, vocab_size=VOCABULARY, **fields
        )

    @property
    def remaining(self) -> int:
        """Output tokens yet to come."""
        return len(self.output) - len(self.req.output_ids)

    def __repr__(self) -> str:
        return f"Request({self.number}, {len(self.prompt)}+{len(self.output)} tokens)"


class Model:
    """Called where a model would run, with the slots already allocated. This one does nothing."""

    def prefill(self, batch: Batch, requests: list[Request]) -> None:
        """`batch` is SGLang's, ready for its forward pass. `requests` are in the same order."""

    def decode(self, request: Request, start: int, end: int) -> None:
        """Compute the positions from `start` to `end`."""

    def track(self, request: Request, slot: Tensor, length: int) -> None:
        """Put the state after `length` tokens, which `decode` has just passed, in a slot."""


def intercept(cache: TreeCache, wrap: Wrapper) -> TreeCache:
    """A stand-in for the cache whose methods are wrapped. The cache's calls to itself are not."""

    class Intercepted:
        __class__ = type(cache)  # SGLang asks isinstance()

        def __getattr__(self, name: str) -> object:
            value = getattr(cache, name)
            if callable(value) and not name.startswith("supports_"):
                value = self.__dict__[name] = wrap(name, value)
            return value

        def __setattr__(self, name: str, value: object) -> None:
            setattr(cache, name, value)

    return Intercepted()


class StalledError(RuntimeError):
    """Nothing runs, and the pools are too small for what waits."""

    def __init__(self, request: Request, problem: str) -> None:
        super().__init__(f"{request} {problem}")
        self.request = request


@contextmanager
def _stopping_without_memory(step: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error).lower():
            raise
        raise StoppedError(
            f"SGLang has admitted {step} that it has no memory for, which would stop a server."
            " Give more memory, or fewer requests at a time."
        ) from error


class Scheduler:
    def __init__(
        self, engine: Engine, model: Model | None = None, wrap: Wrapper | None = None
    ) -> None:
        """`wrap` sees every call that scheduling makes to the cache, to time or count it."""
        self.engine = engine
        self.model = model or Model()
        self.cache = intercept(engine.cache, wrap) if wrap else engine.cache
        self.waiting: list[Request] = []
        self.chunked: Request | None = None
        """The request that is between two chunks of its prefill."""
        self.running: list[Request] = []
        self.decode_steps = self.decoded_tokens = self.most_running = 0
        self.verdict: object = None
        """SGLang's answer to the last request that it was offered in the latest round."""
        self._policy = release().new_policy(self.cache)
        self._processed_tokens = 0
        self._unfinished: dict[Req, Request] = {}
        self._numbers = count()

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def submit(self, prompt: Iterable[int], output: Iterable[int], **fields: object) -> Request:
        """Queue a request. `fields` go to SGLang's `Req`: extra_key, cache_salt, priority..."""
        request = Request(next(self._numbers), prompt, output, **fields)
        longest = min(self.engine.settings.context, self.engine.settings.most_tokens)
        if not (request.prompt and request.output):
            raise ValueError(f"{request} needs at least one token of prompt and one of output.")
        if len(request.prompt) + len(request.output) > longest:
            raise ValueError(f"{request} is longer than {longest}. Raise context and tokens.")
        self._unfinished[request.req] = request
        self._enqueue(request)
        return request

    def _enqueue(self, request: Request) -> None:
        request.req.arrival_processed_tokens = self._processed_tokens
        self._prefetch(request.req)
        self.waiting.append(request)

    def _prefetch(self, req: Req) -> None:
        if self.engine.has_storage:
            req.init_next_round_input(self.cache, cow_mamba=False)
            self.cache.prefetch_from_storage(req.cache_request_handle)

    def step(self, decode_steps: int = DECODE_STEPS) -> None:
        """Prefill if anything can be admitted, and decode otherwise."""
        if not (self.prefill() or self.decode(decode_steps)):
            self.wait()

    def wait(self) -> None:
        """Nothing can run. Let the copies end, or raise StalledError if there are none."""
        if self.engine.link.busy:
            self.engine.link.finish()
        elif self._unfinished:
            raise StalledError(
                self.chunked or self.waiting[0],
                f"does not fit in {self.engine.capacity}."
                " Make the pools larger, or the chunks smaller.",
            )

    def run(self, decode_steps: int = DECODE_STEPS) -> None:
        """Step until every request has finished."""
        while self._unfinished:
            self.step(decode_steps)

    # Prefill

    def prefill(self) -> list[Request]:
        """Run one batch of the next chunk and whatever is admitted. Return those requests."""
        self._store_chunk()
        self.engine.link.poll()
        requests = self._admit() if self.waiting or self.chunked else []
        if not requests:
            return []
        self.most_running = max(self.most_running, len(self.running) + len(requests))
        batch = self._batch(requests, self.chunked)
        with _stopping_without_memory("a prefill"):
            batch.prepare_for_extend()
        self._processed_tokens += batch.extend_num_tokens
        self.engine.link.before_forward(batch)
        self.model.prefill(batch, requests)
        with self._processing_results():
            for request in requests:
                if request is not self.chunked and not self._emit(request, 1):
                    common.checkpoint_kv_cache(request.req, self.cache)
                    self.running.append(request)
        return requests

    def _store_chunk(self) -> None:
        """As in a server, a chunk goes into the cache when the next step begins."""
        if self.chunked and self.chunked.req.extend_end > self.chunked.req.prefix_len:
            common.checkpoint_kv_cache(self.chunked.req, self.cache)

    def _admit(self) -> list[Request]:
        running = self._batch(self.running)
        queue = self._order([request.req for request in self.waiting], running)
        adder, chunked, self.verdict = self._adder(running), None, None
        if self.chunked:
            chunked = self._continue_chunk(adder, self.chunked.req, queue)
        with self._state_slots_set_aside(adder):
            rows, already = self.engine.rows.available_size(), len(adder.can_run_list)
            for req in queue:
                is_full = len(adder.can_run_list) - already >= rows
                if is_full or release().is_closed(adder) or not self._offer(adder, req, chunked):
                    break
        if chunked and adder.new_chunked_req:
            raise StoppedError(
                "short of memory, SGLang has admitted two chunked prefills at once, which would"
                " stop a server. Give more memory, or fewer requests at a time."
            )
        self.chunked = self._unfinished.get(adder.new_chunked_req or chunked)
        self.waiting = [self._unfinished[req] for req in queue if req not in adder.can_run_list]
        return [self._unfinished[req] for req in adder.can_run_list]

    def _order(self, waiting: list[Req], running: Batch) -> list[Req]:
        return release().order(self._policy, waiting, running, self._processed_tokens)

    def _continue_chunk(self, adder: Adder, req: Req, queue: list[Req]) -> Req | None:
        """Add the next chunk. Return the request if more of it is left."""
        req.init_next_round_input()
        limit = release().chunk_limit(self._policy, adder, req, queue, self._processed_tokens)
        adder.chunked_req_limit = limit
        return adder.add_chunked_req(req)

    def _offer(self, adder: Adder, req: Req, chunked: Req | None) -> bool:
        """Try to admit a request. Return whether to go on with the next."""
        if self.engine.has_storage:
            if not self.cache.check_prefetch_progress(req.cache_request_handle):
                return True
            loaded, start = self.cache.pop_prefetch_loaded_span(req.cache_request_handle)
            if loaded:
                req.storage_hit_length, req.storage_hit_start = loaded, start
        release().match(self.cache, adder, req)
        self.verdict = adder.add_one_req(req, chunked is not None, None)
        if req not in adder.can_run_list[-1:]:
            self._drop_match(req)
        elif self._unfinished[req].hit is None:
            self._unfinished[req].hit = req.prefix_len
        return self.verdict == release().verdicts.CONTINUE

    def _drop_match(self, req: Req) -> None:
        """Give back the state slot that matching took for a request that was not admitted."""
        req.kv.mamba_cow_src_index, req.kv.mamba_needs_clear = None, False
        if req.kv.holds_mamba:
            common.release_kv_cache(req, self.cache, checkpoint=False)

    def _adder(self, running_batch: Batch) -> Adder:
        settings = self.engine.settings
        return release().adder_class(
            settings.page,
            self.cache,
            self.engine.allocator,
            running_batch,
            new_token_ratio=1.0,
            rem_input_tokens=max(get_schedule().max_prefill_tokens, settings.chunk),
            rem_chunk_tokens=settings.chunk,
        )

    @contextmanager
    def _state_slots_set_aside(self, adder: Adder) -> Iterator[None]:
        """Allocate the waiting requests' state slots as one group, as SGLang's scheduler does."""
        grouped = self.engine.settings.has_state and not release().defers_state_slots(adder)
        if grouped:
            self.engine.states.slots.alloc_group_begin(len(self.waiting))
        yield
        if grouped:
            self.engine.states.slots.alloc_group_end()

    # Decode

    def decode(self, steps: int = DECODE_STEPS) -> int:
        """Advance every running request, but not past the first to finish. Return how far."""
        self._store_chunk()
        if not self.running:
            return 0
        batch = self._batch(self.running)
        batch.forward_mode = ForwardMode.DECODE
        batch.maybe_evict_swa()
        steps = self._fit(min(steps, *(request.remaining for request in self.running)))
        self.decode_steps += steps
        self.decoded_tokens += steps * len(self.running)
        with _stopping_without_memory("a decode step"):
            allocate_decode(self.cache, [request.req for request in self.running], steps)
        for request in self.running:
            end = request.req.kv.kv_committed_len
            self.model.decode(request, end - steps, end)
            if self.engine.settings.tracks_states:
                for slot, length in _track_states(self.cache, request.req, end - steps, end):
                    self.model.track(request, slot, length)
        with self._processing_results():
            self.running = [request for request in self.running if not self._emit(request, steps)]
        return steps

    def _fit(self, steps: int) -> int:
        """How many of the steps fit in memory. If none does, retract the latest requests."""
        engine = self.engine
        while True:
            reqs = [request.req for request in self.running]
            if engine.can_decode(_slots_needed(reqs, steps, engine.settings.page)):
                return steps
            if steps > 1:
                steps //= 2
            elif engine.link.busy:
                engine.link.finish()
            elif len(reqs) > 1:
                self.retract(self.running[-1])
            else:
                raise StalledError(
                    self.running[0], f"cannot decode in {engine.capacity}. Make the pools larger."
                )

    def _emit(self, request: Request, tokens: int) -> bool:
        """Append output tokens. If that ends the request, release it and return True."""
        req, done = request.req, len(request.req.output_ids)
        req.output_ids.extend(request.output[done : done + tokens])
        if request.remaining:
            return False
        req.finished_len = len(request.output)
        req.finished_reason = release().finish_length(req.finished_len)
        common.release_kv_cache(req, self.cache, checkpoint=True)
        del self._unfinished[req]
        return True

    def retract(self, request: Request) -> None:
        """Send a running request back to the queue, to be prefilled again with its output."""
        self.running.remove(request)
        common.release_kv_cache(request.req, self.cache, checkpoint=False)
        headroom = len(self.running) * envs.SGLANG_RETRACT_DECODE_STEPS.get()
        common.evict_from_tree_cache(self.cache, headroom)
        request.req.reset_for_retract()
        self._enqueue(request)

    def _batch(self, requests: list[Request], chunked: Request | None = None) -> Batch:
        reqs = [request.req for request in requests]
        return release().new_batch(reqs, self.cache, MODEL_CONFIG, chunked and chunked.req)

    @contextmanager
    def _processing_results(self) -> Iterator[None]:
        self.engine.allocator.free_group_begin()
        yield
        self.engine.allocator.free_group_end()


# SGLang decodes one step at a time. These do the work of many steps at once.


def _slots_needed(reqs: list[Req], steps: int, page: int) -> int:
    room = (-req.kv.kv_committed_len % page for req in reqs)
    return sum(-(-(steps - spare) // page) * page for spare in room)


def allocate_decode(cache: TreeCache, reqs: list[Req], steps: int) -> None:
    """Lengthen every request's row by `steps` slots."""
    table, count = cache.req_to_token_pool, steps * len(reqs)
    rows = torch.tensor([req.kv.req_pool_idx for req in reqs])
    old = torch.tensor([req.kv.kv_committed_len for req in reqs])
    if cache.page_size == 1:
        slots = allocation.alloc_token_slots(cache, count)
    else:
        last, new = table.req_to_token[rows, old - 1].long(), old + steps
        if steps == 1:
            slots = allocation.alloc_paged_token_slots_decode(cache, new, new, last)
        else:  # this may evict a page for each request sooner than single steps would
            extend = allocation.alloc_paged_token_slots_extend
            slots = extend(cache, old, old, new, new, last, count)
    table.write((rows[:, None], old[:, None] + torch.arange(steps)), slots.view(-1, steps).int())
    for req in reqs:
        req.kv.kv_allocated_len = req.kv.kv_committed_len = req.kv.kv_committed_len + steps
        req.decode_batch_idx += steps


def _track_states(cache: TreeCache, req: Req, start: int, end: int) -> Iterator[tuple[Tensor, int]]:
    """Yield the slot and the length of each state that decoding from `start` to `end` keeps."""
    kv, grid = req.kv, mamba_track_grid(cache.page_size)
    for length in range(start - start % grid + grid, end + 1, grid):
        if get_exec().mamba.enable_mamba_extra_buffer_lazy:
            batch = release().new_batch([req], cache, MODEL_CONFIG)
            if not release().prepare_lazy_tracking(batch, grid):
                continue
            index = kv.mamba_next_track_idx
            SchedulerBatchResultProcessor.mamba_lazy_post_decode_at_boundary(
                None, req, batch, index
            )
        else:
            index = kv.mamba_last_track_idx = kv.mamba_next_track_idx
            kv.mamba_prev_track_seqlen = kv.mamba_last_track_seqlen
            kv.mamba_next_track_idx = cache.req_to_token_pool.get_mamba_ping_pong_other_idx(index)
        kv.mamba_last_track_seqlen = length
        yield kv.mamba_ping_pong_track_buffer[index], length
