"""Chats with the exact model through a router, in text that has one character for each token."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import tokenizers
import transformers

from support.servers.fleets import NAME
from support.servers.kl import OUR_CACHE
from unified_cache.cpu.exact import ExactModel
from unified_cache.tools.client import Generation
from unified_cache.tools.conversations import PlayedTurn
from unified_cache.tools.exactness import matches_oracle

MODEL, PAGE = ExactModel("SMF", vocab_size=256, context_length=8192), 16
FLAGS = f"""
    --page-size {PAGE} --mamba-radix-cache-strategy extra_buffer --mamba-track-interval {PAGE}
    --max-total-tokens 32768 --max-mamba-cache-size 400 --max-running-requests 16
    --enable-cache-report {" ".join(OUR_CACHE)}
""".split()
_FIRST = ord("一")


def save_model(folder, model=MODEL):
    """Its replies never end by themselves."""
    config = model.save(folder) / "config.json"
    end = {"eos_token_id": MODEL.vocab_size}
    config.write_text(json.dumps(json.loads(config.read_text()) | end))
    vocabulary = {chr(_FIRST + token): token for token in range(MODEL.vocab_size)}
    bpe = tokenizers.models.BPE(vocabulary | {"<end>": MODEL.vocab_size}, [])
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    ).save_pretrained(folder)
    return str(folder)


def words(length, rng=random):
    return "".join(chr(_FIRST + rng.randrange(MODEL.vocab_size)) for _ in range(length))


class Turn(NamedTuple):
    prompt: int
    history: int
    """How much of the prompt the turn before has computed."""
    hit: int
    reply: dict

    @property
    def resumes(self):
        """Whether it hits its history, but for a margin and the spacing of states."""
        return self.hit > self.history - 3 * PAGE


class Chat:
    def __init__(self, fleet, system="", is_marked=False):
        self._fleet = fleet
        block = {"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}
        opening = {"role": "system", "content": [block] if is_marked else system}
        self._messages, self._text, self._history = [opening] * bool(system), system, 0

    def say(self, text, length=24, **fields):
        """The reply must be exact."""
        messages = [*self._messages, {"role": "user", "content": text}]
        body = {"model": NAME, "messages": messages, "max_tokens": length, "temperature": 0}
        url = f"{self._fleet.url}/v1/chat/completions"
        response = httpx.post(url, json=body | fields, trust_env=False, timeout=600)
        assert response.is_success, response.text
        reply = response.json()
        said = reply["choices"][0]["message"]["content"]
        prompt, self._text = self._text + text, self._text + text + said
        prompt_ids, output_ids = ([ord(c) - _FIRST for c in each] for each in (prompt, said))
        assert len(output_ids) == length
        assert matches_oracle(MODEL, PlayedTurn(prompt_ids, Generation(output_ids, [], 0)))
        self._messages = [*messages, {"role": "assistant", "content": said}]
        history, self._history = self._history, len(prompt) + length
        hit = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Turn(len(prompt), history, hit, reply)


def agents(fleet, count=12, turns=8, system=512, seed=0):
    """They share a system prompt, start within seconds, and pause between turns. Returns their
    follow-up turns.
    """
    opening = words(system)

    def work(number):
        rng, chat, played = random.Random(f"{seed} {number}"), Chat(fleet, opening), []
        for turn in range(turns):
            time.sleep(rng.uniform(0, 0.5 if turn else 2))
            played.append(chat.say(words(rng.randint(50, 250)), rng.randint(8, 40)))
        return played[1:]

    with ThreadPoolExecutor(count) as pool:
        return [turn for played in pool.map(work, range(count)) for turn in played]
