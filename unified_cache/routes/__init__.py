"""The OpenAI and Anthropic APIs, in the process that serves HTTP: hints in, explanations out."""
