"""How the policy is chosen, and which launches are refused."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.in_process.scheduler import follow_up, serving, text
from unified_cache.settings import StartupError

register_cpu_ci(est_time=15, suite="unit")

VARIABLE = "UNIFIED_CACHE_EVICTION_POLICY"


def policy_in_force(flag, variable):
    """Told by what it evicts."""
    with serving(policy=flag, shape="mamba", environment={VARIABLE: variable}) as server:
        often, recently = text(64), text(64)
        for prompt in (often, often + text(5), often + text(5), recently):
            server.serve(prompt)
        server.evict(state=1)
        return "frequency" if server.cached(often) else "lru"


def refusal(**settings):
    with pytest.raises(StartupError) as error, serving(**settings):
        pass
    return str(error.value)


@pytest.mark.parametrize(
    ("variable", "policy"),
    [("frequency", "frequency"), (" FreQuency\t", "frequency"), ("lru", "lru"), (" LRU ", "lru")],
)
def test_the_variable_chooses_whatever_its_case_and_spaces(variable, policy):
    assert policy_in_force(None, variable) == policy


@pytest.mark.parametrize(
    ("flag", "variable"), [("lru", "frequency"), ("frequency", "lru"), ("lru", "nonsense")]
)
def test_the_flag_beats_the_variable(flag, variable):
    assert policy_in_force(flag, variable) == flag


def test_an_unknown_policy_in_the_flag():
    message = refusal(policy="nonsense")
    for part in ("'nonsense'", "--radix-eviction-policy", "lru", "frequency"):
        assert part in message


def test_an_unknown_policy_in_the_variable():
    message = refusal(policy=None, environment={VARIABLE: "nonsense"})
    for part in ("'nonsense'", VARIABLE, "lru", "frequency"):
        assert part in message


@pytest.mark.parametrize("policy", ["lru", "frequency"])
def test_an_unknown_option(policy):
    message = refusal(policy=policy, policy_config={"colour": 1})
    for part in ("'colour'", policy, "--radix-eviction-policy-config"):
        assert part in message


def test_a_bad_variable_is_refused_with_the_cache_off_too():
    environment = {"UNIFIED_CACHE_RECORD_MAX_MIB": "lots"}
    message = refusal(
        policy=None, server_args={"disable_radix_cache": True}, environment=environment
    )
    assert "UNIFIED_CACHE_RECORD_MAX_MIB is 'lots'. Give a whole number" in message


@pytest.mark.parametrize("field", ["enable_lmcache", "enable_flexkv"])
def test_an_unsupported_flag(field):
    message = refusal(policy="lru", server_args={field: True})
    assert f"--{field.replace('_', '-')} is not supported" in message


@pytest.mark.parametrize("shape", ["full", "swa", "mamba", "swa+mamba"])
def test_disabling_the_radix_cache_still_works(shape):
    settings = {"strategy": "no_buffer", "server_args": {"disable_radix_cache": True}}
    with serving(policy=None, shape=shape, **settings) as server:
        server.check = lambda: None  # it reads our cache's books; the model still checks each read
        first = server.serve(text(600), 70)
        assert server.serve(follow_up(first), 70).hit == 0
        assert server.engine.used() == (0, 0, 0)
        server.engine.check_idle()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
