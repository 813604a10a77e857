"""The one way for a test to tell SGLang's releases apart."""

import sglang

BEFORE_1_0 = sglang.__version__.startswith("0.")
