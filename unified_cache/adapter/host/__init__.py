"""The host tier, and whatever else uses SGLang's host pools."""
