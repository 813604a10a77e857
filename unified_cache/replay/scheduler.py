"""SGLang's scheduling loop, one step at a time.

Ordering, admission, allocation, checkpoints and release are SGLang's own code. Unlike in a server,
a step's result is processed before the next step is planned, decoding advances many tokens at
once, admission knows each output's length, and no batch mixes prefill with decode.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count

from sglang.srt.environ import envs
from sglang.srt.mem_cache import common
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_schedule

from unified_cache.engine.objects import Adder, Batch, Req
from unified_cache.replay import decoding
from unified_cache.replay.engine import MODEL_CONFIG, Engine
from unified_cache.replay.hooks import Model, Wrapper, intercept
from unified_cache.replay.outcome import StoppedError
from unified_cache.replay.release import release
from unified_cache.replay.request import Request

DECODE_STEPS = 128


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
        if self.prefill() or self.decode(decode_steps):
            return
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
        """As in a server, a chunk is stored when the next step begins."""
        if self.chunked and self.chunked.req.extend_end > self.chunked.req.prefix_len:
            common.checkpoint_kv_cache(self.chunked.req, self.cache)

    def _admit(self) -> list[Request]:
        running = self._batch(self.running)
        waiting = [request.req for request in self.waiting]
        queue = release().order(self._policy, waiting, running, self._processed_tokens)
        adder, chunked = self._adder(running), None
        if self.chunked:
            chunked = self._continue_chunk(adder, self.chunked.req, queue)
        with self._state_slots_set_aside(adder):
            rows, already = self.engine.rows.available_size(), len(adder.can_run_list)
            for req in queue if self.engine.has_storage else queue[:rows]:  # some wait for a store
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
        verdict = adder.add_one_req(req, chunked is not None, None)
        if req not in adder.can_run_list[-1:]:
            self._drop_match(req)
        elif self._unfinished[req].hit is None:
            self._unfinished[req].hit = req.prefix_len
        return verdict == release().verdicts.CONTINUE

    def _drop_match(self, req: Req) -> None:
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
            decoding.allocate(self.cache, [request.req for request in self.running], steps)
        for request in self.running:
            end = request.req.kv.kv_committed_len
            self.model.decode(request, end - steps, end)
            if self.engine.settings.tracks_states:
                for slot, length in decoding.track_states(
                    self.cache, request.req, end - steps, end
                ):
                    self.model.track(request, slot, length)
        with self._processing_results():
            self.running = [request for request in self.running if not self._emit(request, steps)]
        return steps

    def _fit(self, steps: int) -> int:
        """Take fewer steps if memory is short, and failing that retract the latest requests."""
        engine = self.engine
        while True:
            reqs = [request.req for request in self.running]
            if engine.can_decode(decoding.slots_needed(reqs, steps, engine.settings.page)):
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
