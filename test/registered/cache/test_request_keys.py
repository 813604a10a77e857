"""What keeps requests with the same text apart: LoRA adapters and media."""

import sys
from array import array
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.managers.mm_utils import MultiModalityDataPaddingPatternMultimodalTokens
from sglang.test.ci.ci_register import register_cpu_ci

from support.capabilities import HAS_BIDIRECTIONAL_PREFIXES, SERVES_UNLIMITED_OCR, needs
from support.in_process.points import prompt_point
from support.in_process.scheduler import serving, text
from support.sglang_api import req_types
from unified_cache.engine import salts
from unified_cache.replay.scheduler import Model

register_cpu_ci(est_time=15, suite="unit")

IMAGE_TOKEN = 149_999
MODELS = {"eagle": {"shape": "swa", "eagle": True}, "hybrid": {"shape": "swa+mamba", "page": 16}}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def server(request, policy):
    with serving(policy=policy, **request.param) as server:
        yield server


def ask_about(server, head, pixels, tail, tokens=100):
    """Serve a prompt with an image, padded and keyed as the scheduler does it."""
    span = [(len(head), len(head) + tokens - 1)]
    image = req_types.MultimodalDataItem(
        modality=req_types.Modality.IMAGE, feature=torch.tensor(pixels), offsets=span
    )
    image.set_pad_value()
    media = req_types.MultimodalInputs(mm_items=[image], im_token_id=IMAGE_TOKEN)
    prompt = array("q", [*head, *[IMAGE_TOKEN] * tokens, *tail])
    padding = MultiModalityDataPaddingPatternMultimodalTokens()
    request = server.submit(padding.pad_input_tokens(prompt, media))
    request.req.extend_image_inputs(media)
    server.run()
    return request


def test_each_lora_adapter_has_prefixes_of_its_own(server):
    prompt, adapters = text(200), [None, "first", "second"]
    assert [server.serve(prompt, lora_id=name).hit for name in adapters] == [0, 0, 0]
    hits = [server.serve(prompt + text(5), lora_id=name).hit for name in adapters]
    assert hits == [prompt_point(server, 200)] * 3


@pytest.mark.parametrize("tokens", [2, 100])
def test_an_image_is_reused_and_another_is_not_taken_for_it(server, tokens):
    head, tail = text(30), text(170 - tokens)
    ask_about(server, head, [1.0], tail, tokens)
    assert ask_about(server, head, [2.0], tail, tokens).hit <= len(head)
    assert ask_about(server, head, [1.0], tail + text(5), tokens).hit == prompt_point(server, 200)


@needs(HAS_BIDIRECTIONAL_PREFIXES)
@pytest.mark.parametrize("shape", ["full", "swa+mamba"])
def test_nothing_is_stored_past_tokens_that_attend_to_later_ones(shape, policy):
    with serving(policy=policy, shape=shape, chunk=512) as server:
        request = server.submit(text(300), 100)
        request.req.bidir_prefix_len = 128
        server.run()
        assert server.engine.used().full == 128


@needs(SERVES_UNLIMITED_OCR)
def test_unlimited_ocr_keeps_a_windows_tail_and_lends_it_to_the_next():
    """SGLang launches this model with the radix cache disabled, whichever back end is named.

    No KV is copied, which takes the model's attention back end. So only the books are checked.
    """
    from sglang.srt.managers.req_types import FINISH_MATCHED_TOKEN
    from sglang.srt.mem_cache.common import release_kv_cache
    from sglang.srt.models.unlimited_ocr_v2_support.document_reuse import DocReuse

    (marker,) = text(1)
    page = [marker, *[IMAGE_TOKEN] * 255]
    backend = SimpleNamespace(
        block_size=16,
        page_state=SimpleNamespace(
            page_token_id=marker, image_token_id=IMAGE_TOKEN, per_page_image_tokens=255
        ),
        coord_state=SimpleNamespace(max_pages=8),
    )
    settings = {"page": 16, "chunk": 1024, "server_args": {"disable_radix_cache": True}}
    with serving(policy=None, model=lambda _: Model(), **settings) as server:
        cache, engine = server.cache, server.engine
        server.check = cache.sanity_check  # the other checks know of no document's slots
        documents = DocReuse(cache=cache, backend=backend, on_window_finished=lambda _: None)
        cache.enable_uocr_doc_reuse(documents)

        def window(**options):
            request = server.submit([*page, *page, *text(5)], 50)
            request.req.sampling_params.custom_params = {"uocr_doc_id": "d", **options}
            return request

        first = window(uocr_doc_keep=True)
        server.prefill()
        server.decode(20)
        server.running.remove(first)
        del server._unfinished[first.req]
        first.req.finished_reason = FINISH_MATCHED_TOKEN(0)
        release_kv_cache(first.req, cache, checkpoint=True)
        assert 128 < documents.held_tokens() == engine.used().full < 256
        engine.check_idle()

        second = window(uocr_doc_reuse=True, uocr_doc_page_base=2)
        server.run()
        assert second.hit == 1 + 128  # the marker, and the tail of the last image
        assert engine.used().full == documents.held_tokens() == 0
        engine.check_idle()


@pytest.mark.parametrize(("fields", "salt"), [({}, "a"), ({"cache_salt": None}, None)])
def test_every_pipeline_stage_finds_the_same_salt_in_the_sampling_parameters(fields, salt):
    """Each stage builds its request from the same message. Only embeddings carry a salt there."""
    sampling, found = SimpleNamespace(custom_params={"unified_cache_salt": "a"}), []
    for _ in range(2):
        arguments = None, "id", "", [1], sampling
        salts.give_to_request(lambda *_, cache_salt: found.append(cache_salt), *arguments, **fields)
    assert found == [salt, salt]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
