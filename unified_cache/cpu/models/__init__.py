"""Models that SGLang imports through SGLANG_EXTERNAL_MODEL_PACKAGE."""
