"""Names for SGLang's objects, which are untyped and whose classes differ between releases."""

from typing import Any, TypeAlias

Req: TypeAlias = Any
Batch: TypeAlias = Any
"""A `ScheduleBatch` in the scheduler, and a `ForwardBatch` in a model."""
Adder: TypeAlias = Any
"""A `PrefillAdder`, which admits requests to one batch."""
TreeCache: TypeAlias = Any
"""Our cache or stock's."""
Rows: TypeAlias = Any
"""A `ReqToTokenPool`."""
Allocator: TypeAlias = Any
Layer: TypeAlias = Any
AttentionBackend: TypeAlias = Any
SglangObject: TypeAlias = Any
"""Any other."""
