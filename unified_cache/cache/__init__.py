"""A request's way through the cache: `api` takes SGLang's calls, and each step has a file."""
