"""Run a /rerun-test line in this checkout, and print the reply.

Exits with 0 if the tests passed, 1 if they did not, and 2 if the line was refused.
"""

import argparse
import os
import sys

from bootstrap import PYTHON, ROOT, TESTED_SGLANG, prepare
from ci import checkout, replies
from ci.commands import RERUN_TEST, Refusal, parse


def rerun_test(line: str, *, set_up: bool) -> bool:
    command = parse(line)
    if command is None or command.name != RERUN_TEST:
        raise Refusal(f"Only `{RERUN_TEST} FILE[::Class[.method]] ...` works in a checkout.")
    tests = {target: checkout.check(ROOT, target) for target in command.targets()}
    python, env = (PYTHON, prepare(TESTED_SGLANG[0])) if set_up else (sys.executable, os.environ)
    results = [checkout.run(ROOT, test, hardware, python, env) for test, hardware in tests.items()]
    print(replies.tested("this checkout", results))
    return all(result.passed for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--no-setup", action="store_true", help="use this Python as it is, and not .venv")
    add("line", nargs=argparse.REMAINDER, help="the command (default: the variable SLASH_COMMAND)")
    options = parser.parse_args()
    line = " ".join(options.line) or os.environ.get("SLASH_COMMAND", "")
    try:
        sys.exit(0 if rerun_test(line, set_up=not options.no_setup) else 1)
    except Refusal as refusal:
        print(replies.refused(refusal))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
