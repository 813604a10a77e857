"""Recorded traffic: reading it, and turning it into tokens to replay.

    trace = read_trace("conversation_trace.jsonl")
    for prompt, output in Workload(trace, stitch="output"):
        ...

From a path to tokens:

    reader          `read_trace` recognizes the format, and drives the next three steps
    files           paths to rows, which are JSON objects; `server_output` finds them in a log
    formats/        rows to requests, in a module for each format; `fields` reads their values
    timeline        requests to a `trace.Trace`: in order of arrival, with prompts as blocks
    workload        a trace to tokens

Formats that hold API requests go through `request_log`. It finds a request with `exchange`, and
tokenizes it with `prompts`. Anthropic and Responses requests first pass `to_chat` and `converters`.
Only `converters` imports SGLang, and only `prompts` imports transformers, each on first use.
"""
