"""The command line, short of starting a server."""

import signal
import socket
import sys
from importlib.metadata import version

import pytest
from click.testing import CliRunner
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import output_of
from unified_cache.tools.cli import main
from unified_cache.tools.terminal import interruptible, track

register_cpu_ci(est_time=3, suite="unit")
pytestmark = pytest.mark.without_sglang


def test_version():
    assert version("sglang-unified-cache") in CliRunner().invoke(main, ["--version"]).output


def test_the_command_loads_neither_sglang_nor_torch():
    modules = ", ".join(f"unified_cache.tools.{name}" for name in ("cli", *main.commands))
    program = f"import sys, {modules}; print(*sys.modules)"
    assert not {"sglang", "torch"} & set(output_of(sys.executable, "-c", program).split())


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["some/model"], "Name a model with --model"),
        (["--turns", "-1"], "--turns"),
        (["--port", "70000"], "--port"),
        (["--model", ""], "--model"),
        (["--page-size", "16"], "after --"),
        (["--", "--device", "cuda"], "Remove --device"),
    ],
)
def test_bad_arguments_are_named(arguments, advice):
    result = CliRunner().invoke(main, ["demo", *arguments])
    assert result.exit_code == 2
    assert advice in result.stderr


def test_a_folder_without_a_model_is_named(tmp_path):
    result = CliRunner().invoke(main, ["demo", "--model", str(tmp_path)])
    assert result.exit_code == 2
    assert str(tmp_path) in result.stderr


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = CliRunner().invoke(main, ["demo", "--port", str(port)])
    assert result.exit_code == 2
    assert f"port {port}" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_second_signal_does_not_cut_the_clean_up_short(number):
    program = f"""
import signal
from unified_cache.tools.terminal import Interrupted, interruptible
signal.signal(signal.SIGHUP, signal.SIG_DFL)
try:
    with interruptible():
        try:
            signal.raise_signal({number})
        finally:
            signal.raise_signal({number})
            print("cleaned")
except Interrupted as interrupted:
    print(interrupted.exit_code)
"""
    assert output_of(sys.executable, "-c", program).split() == ["cleaned", str(128 + number)]


def test_signal_handlers_are_restored():
    before = signal.getsignal(signal.SIGTERM)
    with interruptible():
        assert signal.getsignal(signal.SIGTERM) != before
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(("total", "lines"), [(1, 1), (3, 3), (16, 5), (160, 5)])
def test_progress_in_a_log_is_a_few_lines(total, lines, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    assert track("Step", range(total), total) == list(range(total))
    printed = capsys.readouterr().err.splitlines()
    assert len(printed) == lines
    assert printed[-1] == f"Step: {total}/{total}"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
