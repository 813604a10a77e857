"""FULL: a pretrained model's logprobs do not depend on the cache, and chat clients see its hits."""

import sys

import openai
import pytest
from sglang.test.ci.ci_register import register_cpu_ci
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.servers.kl import OUR_CACHE, KlChecks
from unified_cache.cpu.server import CpuServer

register_cpu_ci(est_time=80, suite="nightly")

MODEL = "distilbert/distilgpt2"
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"  # it has none


class TestDistilGpt2(KlChecks):
    pool_tokens = 256
    scale = 8
    conversations = 2
    resumes_anywhere = True

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        template = tmp_path_factory.mktemp("chat") / "template.jinja"
        template.write_text(TEMPLATE)
        flags = f"--max-total-tokens {cls.pool_tokens} --chunked-prefill-size 32"
        flags += f" --chat-template {template}"
        with CpuServer(MODEL, [*OUR_CACHE, *flags.split(), "--enable-cache-report"]) as server:
            yield server

    def test_the_openai_client_holds_a_chat_and_sees_cached_tokens(self, client):
        messages, replies = [], []
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", http_client=direct) as api:
            for mayor in ("The mayor of Paris", " but the mayor of Rome", " and that of Madrid"):
                messages.append({"role": "user", "content": f"{mayor} said that he would"})
                reply = api.chat.completions.create(
                    model=MODEL, messages=messages, temperature=0, max_tokens=10
                )
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
                replies.append(reply)

        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model, history = AutoModelForCausalLM.from_pretrained(MODEL), ""
        for message in messages:
            if message["role"] == "assistant":
                prompt = tokenizer(history, return_tensors="pt")
                output = model.generate(**prompt, do_sample=False, max_new_tokens=10)[0]
                assert message["content"] == tokenizer.decode(output[prompt.input_ids.numel() :])
            history += message["content"]
        first, *later = (reply.usage for reply in replies)
        assert not (first.prompt_tokens_details and first.prompt_tokens_details.cached_tokens)
        for before, usage in zip([first, *later], later, strict=False):
            cached = usage.prompt_tokens_details.cached_tokens
            assert before.total_tokens - 1 <= cached <= before.total_tokens


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
