import gc

import pytest

from unified_cache.core.policies.adaptive import placement as adaptive


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all of SGLang


@pytest.fixture(params=[None, "lru"], ids=["default", "lru"])
def policy(request):
    """What users get, and the policy that keeps every checkpoint and frees at once."""
    return request.param


@pytest.fixture
def whole_prompts(monkeypatch):
    """For tests that say exactly where a prompt's point is. The default policy starts as it is
    once a few next turns have repeated their prompts whole: with no margin before a prompt's end.
    """
    monkeypatch.setattr(adaptive, "_AT_FIRST", 0)
