"""actionlint finds nothing in the workflows."""

import shutil
import sys

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT, output_of

register_cpu_ci(est_time=2, suite="nightly")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on the PATH")
def test_actionlint_passes():
    files = [path.relative_to(ROOT) for path in (ROOT / ".github/workflows").iterdir()]
    assert output_of("actionlint", "-config-file=.github/actionlint.yaml", *files, cwd=ROOT) == ""


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
