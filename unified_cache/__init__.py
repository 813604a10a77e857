"""A prefix cache for hybrid models that plugs into stock SGLang."""
