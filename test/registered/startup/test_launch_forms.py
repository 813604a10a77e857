"""The operator's policy is honoured however the server is launched."""

import logging
import sys
from unittest.mock import patch

import msgspec
import pytest
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.runtime_context import get_memory
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import serving, text

register_cpu_ci(est_time=20, suite="unit")

VARIABLE = "UNIFIED_CACHE_EVICTION_POLICY"
POLICY, MARK = "radix_eviction_policy", "_radix_eviction_policy_explicitly_set"


class Launched(Exception):
    pass


def from_engine(**keywords):
    """The arguments that `Engine` would start its scheduler with."""

    def launch(*_, server_args, **__):
        raise Launched(server_args)

    with (
        patch.object(Engine, "_launch_subprocesses", launch),
        patch("atexit.register"),
        pytest.raises(Launched) as launched,
    ):
        Engine(**{"model_path": "dummy"} | keywords)
    return launched.value.args[0]


def from_command_line(*words):
    with patch("logging.basicConfig"):
        return prepare_server_args(["--model-path", "dummy", *words])


def policy_in_force(launch, variable="frequency", **resolved):
    """Told by what it evicts."""
    fields = {POLICY: getattr(launch, POLICY), MARK: getattr(launch, MARK), **resolved}
    with (
        patch.object(ServerArgs, "launch_command", launch.launch_command),
        serving(
            policy=None, shape="mamba", server_args=fields, environment={VARIABLE: variable}
        ) as server,
    ):
        assert (
            get_memory().radix_eviction_policy == "lru"
        )  # or the cache hears nothing of the queue
        often, recently = text(64), text(64)
        for prompt in (often, often + text(5), often + text(5), recently):
            server.serve(prompt)
        server.evict(state=1)
        return "frequency" if server.cached(often) else "lru"


@pytest.mark.parametrize(
    ("keywords", "policy"),
    [
        ({POLICY: "lru"}, "lru"),
        ({"page_size": 1, POLICY: "lru", "log_level": "info"}, "lru"),
        ({}, "frequency"),
        ({"served_model_name": f"{POLICY}='lru'"}, "frequency"),
    ],
)
def test_a_keyword_of_engine_beats_the_variable(keywords, policy):
    assert policy_in_force(from_engine(**keywords)) == policy


def test_a_keyword_of_engine_beats_a_models_default():
    """SGLang resolves an unmarked lru to priority for Qwen3-VL."""
    assert policy_in_force(from_engine(**{POLICY: "lru"}), **{POLICY: "priority"}) == "lru"


@pytest.mark.parametrize(
    ("words", "policy"), [((), "frequency"), (("--radix-eviction-policy", "lru"), "lru")]
)
def test_parsed_arguments_keep_their_meaning_when_given_to_engine(words, policy):
    parsed = from_command_line(*words)
    assert policy_in_force(from_engine(server_args=parsed)) == policy
    assert policy_in_force(from_engine(**msgspec.structs.asdict(parsed))) == policy


def test_a_config_file_beats_the_variable(tmp_path):
    config = tmp_path / "server.yaml"
    config.write_text("radix-eviction-policy: lru")
    assert policy_in_force(from_command_line("--config", str(config))) == "lru"


def test_the_log_says_that_an_object_hides_the_choice(caplog):
    launch = from_engine(server_args=ServerArgs(model_path="dummy", **{POLICY: "lru"}))
    with caplog.at_level(logging.INFO, "unified_cache"):
        assert policy_in_force(launch, variable="lru") == "lru"
        policy_in_force(from_command_line(), variable="")
        assert VARIABLE not in caplog.text
        policy_in_force(launch, variable="")
    assert "the policy is adaptive" in caplog.text
    assert f"set {VARIABLE}=lru" in caplog.text


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
