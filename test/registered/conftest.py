import gc
from functools import cache

import msgspec
import pytest

# SGLang lists the fields of `ServerArgs` several times for every engine, and each time msgspec
# evaluates hundreds of annotations.
_fields, _fields_of_class = msgspec.structs.fields, cache(msgspec.structs.fields)
msgspec.structs.fields = lambda of: _fields_of_class(of) if isinstance(of, type) else _fields(of)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all of SGLang


@pytest.fixture(params=[None, "lru"], ids=["default", "lru"])
def policy(request):
    """What users get, and the policy that keeps every checkpoint and frees at once."""
    return request.param
