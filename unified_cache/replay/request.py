"""A request whose output is known beforehand."""

from array import array
from collections.abc import Iterable

from sglang.srt.sampling.sampling_params import SamplingParams

from unified_cache.replay.engine import VOCABULARY
from unified_cache.replay.release import release


class Request:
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
