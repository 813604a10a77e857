import pytest


@pytest.fixture(params=[None, "lru"], ids=["default", "lru"])
def policy(request):
    return request.param
