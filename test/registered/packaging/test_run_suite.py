"""scripts/run_suite.py, on folders of made-up tests."""

import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, run

register_cpu_ci(est_time=5, suite="unit")

MAIN = 'if __name__ == "__main__":\n    print()\n'


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, suite="unit", seconds=1, hw="cpu", more="", passes=True):
    with open(f"test_{name}.py", "w") as file:
        file.write(
            f"register_{hw}_ci = dict\n"
            f"register_{hw}_ci(est_time={seconds}, suite={suite!r}, {more})\n"
            f"def test_{name}():\n    assert {passes}\n{MAIN}"
        )


def run_suite(*arguments):
    return run(sys.executable, ROOT / "scripts/run_suite.py", "--root=.", *arguments)


def chosen(*arguments):
    done = run_suite("--list", *arguments)
    assert done.returncode == 0, done.stderr
    return [name.removeprefix("test_").removesuffix(".py") for name in done.stdout.split()]


def refusal(*arguments):
    done = run_suite(*arguments)
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    return done.stderr


def test_selection_by_suite_hardware_and_name():
    write("quick")
    write("boot", "server")
    write("soak", "nightly")
    write("gpu", "server", hw="cuda")
    assert chosen("--suite=server") == ["boot"]
    assert chosen("--suite=server", "--suite=unit") == ["quick", "boot"]
    assert chosen("--suite=server", "--hw=cuda") == ["gpu"]
    assert chosen("--suite=unit", "test_soak.py") == ["quick", "soak"]


def test_partitions_are_balanced_by_time_and_cover_every_file():
    for name, seconds in {"a": 10, "b": 20, "c": 30, "d": 60}.items():
        write(name, seconds=seconds)
    halves = [
        chosen("--suite=unit", "--auto-partition-size=2", f"--auto-partition-id={part}")
        for part in range(2)
    ]
    assert halves == [["d"], ["a", "b", "c"]]


def test_a_disabled_file_is_left_out_aloud():
    write("on")
    write("off", more="disabled='it needs two GPUs'")
    done = run_suite("--suite=unit", "--list")
    assert done.stdout.split() == ["test_on.py"]
    assert "it needs two GPUs" in done.stderr


@pytest.mark.parametrize(
    "source",
    [
        MAIN,
        "register_cpu_ci(est_time=1, suite='unit')\n",
        f"register_cpu_ci(est_time=1, suite='weekly')\n{MAIN}",
        f"register_cpu_ci(est_time=1, suite='unit', nightly=True)\n{MAIN}",
        "def (",
    ],
    ids=["unregistered", "cannot run by itself", "unknown suite", "two suites", "syntax error"],
)
def test_a_bad_file_stops_every_suite(source, tmp_path):
    write("good", "server")
    (tmp_path / "test_bad.py").write_text(source)
    assert "test_bad.py" in refusal("--suite=server")


def test_a_misnamed_file_is_not_passed_over(tmp_path):
    write("good")
    (tmp_path / "conftest.py").touch()
    (tmp_path / "eviction_test.py").write_text(MAIN)
    assert "eviction_test.py" in refusal("--suite=unit")


def test_a_named_file_of_other_hardware_is_not_passed_over():
    write("good")
    write("gpu", hw="cuda")
    assert "test_gpu.py is not registered for cpu" in refusal("--suite=unit", "test_gpu.py")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suite=nightly"], "no cpu test matches"),
        (["test_missing.py"], "test_missing.py is not a test file"),
        (["--suite=unit", "--auto-partition-id=1"], "below --auto-partition-size"),
    ],
)
def test_a_choice_of_nothing_is_an_error(arguments, message):
    write("good")
    assert message in refusal(*arguments)


def test_pytest_gets_the_options_and_decides_the_exit_code(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    write("right")
    write("wrong", passes=False)
    assert run_suite("--suite=unit").returncode == pytest.ExitCode.TESTS_FAILED
    assert run_suite("--suite=unit", "--", "-k", "right").returncode == pytest.ExitCode.OK


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
