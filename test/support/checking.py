"""`unified-cache check`, in process."""

import json

from click.testing import CliRunner

from unified_cache.tools.cli import main


def check(*words):
    return CliRunner().invoke(main, ["check", *map(str, words)], catch_exceptions=False)


def findings(*line, memory=None):
    result = check("--json", *(("--memory", memory) if memory else ()), "--", *line)
    assert result.exit_code in (0, 1), result.stderr
    found = json.loads(result.stdout)
    assert (found["verdict"], bool(found["reasons"])) == [("works", 0), ("refused", 1)][
        result.exit_code
    ]
    return found
