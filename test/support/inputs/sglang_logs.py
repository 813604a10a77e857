"""Logs as the installed SGLang's own writers make them."""

import asyncio
import tempfile
from pathlib import Path
from types import SimpleNamespace

from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.observability.request_metrics_exporter import FileRequestMetricsExporter

from support.inputs.logs import chat_request
from support.sglang_api import request_logger


def request(**fields):
    made = GenerateReqInput(**fields)
    made.normalize_batch_and_arguments()
    return made


def result(call, **meta):
    meta = {
        "finish_reason": {"type": "stop", "matched": 2},
        "completion_tokens": call.output,
        "e2e_latency": 0.5,
        "response_sent_to_client_ts": call.time + 0.5,
        **meta,
    }
    return {"text": call.reply["content"], "meta_info": meta}


def serve(logger, call, **prompt):
    served = request(rid=call.id, **(prompt or {"input_ids": call.ids}))
    logger.log_openai_received_request(chat_request(call))
    logger.log_received_request(served)
    logger.log_finished_request(served, result(call))


def log_lines(write, form="json", level=3):
    """What `write(logger)` logs."""
    with tempfile.TemporaryDirectory() as folder:
        logger = request_logger.RequestLogger(True, level, form, [folder])
        write(logger)
        for handler in logger.targets[0].handlers:
            handler.close()
        (file,) = Path(folder).iterdir()
        return file.read_text("utf-8").split("\n")[:-1]


def metrics_lines(pairs, skipped=None):
    """For pairs of a request and its result."""

    async def write(exporter):
        for pair in pairs:
            await exporter.write_record(*pair)
        exporter.close()

    with tempfile.TemporaryDirectory() as folder:
        settings = SimpleNamespace(export_metrics_to_file_dir=folder)
        asyncio.run(write(FileRequestMetricsExporter(settings, skipped, None)))
        files = sorted(Path(folder).iterdir())
        return [line for file in files for line in file.read_text().splitlines()]
