import pytest


@pytest.fixture(params=[None, "lru"], ids=["default", "lru"])
def policy(request):
    """What users get, and the policy that keeps every checkpoint and frees at once."""
    return request.param
