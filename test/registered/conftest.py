import gc

import pytest


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all of SGLang


@pytest.fixture(params=[None, "lru"], ids=["default", "lru"])
def policy(request):
    """What users get, and the policy that keeps every checkpoint and frees at once."""
    return request.param
