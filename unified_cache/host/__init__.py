"""The second tier, in host memory, and whatever else uses SGLang's host pools."""
