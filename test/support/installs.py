"""An environment that stands for a machine which already has SGLang."""

import site
import venv
from importlib.metadata import distributions


def create_environment(folder):
    """Link in everything that is installed here, except this project and pip."""
    venv.create(folder, with_pip=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    borrowed = folder.with_name("borrowed")  # pip never uninstalls outside its environment
    borrowed.mkdir()
    for package in distributions(path=site.getsitepackages()):
        if package.name not in ("sglang-unified-cache", "pip"):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (borrowed / name).is_symlink():
                    (borrowed / name).symlink_to(package.locate_file(name))
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")
