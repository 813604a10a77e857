"""Recorded traffic: reading it, and turning it into tokens. Only `converters` imports SGLang.

trace = read_trace("conversation_trace.jsonl")
for prompt, output in Workload(trace, stitch="output"):
    ...
"""
