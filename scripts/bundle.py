"""Pack `unified-cache demo --shrink` for a machine that has only torch and Triton, and no network.

There, unpack the archive and run `python3 bundle/run.py demo --shrink --model FOLDER`.
"""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import sys
import tarfile
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from bootstrap import OVERLAY_PACKAGES, ROOT, TESTED_SGLANG, install, prepare, site_packages

MOST_BYTES = 60 << 20
# All that a shrunk server and the demo import, besides torch and what comes with it.
PACKAGES = """
    aiohappyeyeballs aiohttp aiosignal annotated-doc annotated-types anyio apache-tvm-ffi attrs
    certifi charset-normalizer click compressed-tensors dill distro einops fastapi frozenlist gguf
    h11 httpcore httpx huggingface-hub idna jiter jsonschema jsonschema-specifications loguru
    markdown-it-py mdurl msgspec multidict numpy openai orjson packaging partial-json-parser pillow
    prometheus-client propcache psutil pybase64 pydantic pydantic-core pygments python-multipart
    pyyaml pyzmq referencing regex requests rich rpds-py safetensors setproctitle sniffio starlette
    tokenizers tqdm transformers typing-extensions typing-inspection urllib3 uvicorn uvloop xxhash
    opentelemetry-api sentencepiece yarl
"""
# SGLang imports these for media, grammars and notebooks, none of which the demo uses.
LEFT_EMPTY = "IPython", "soundfile", "torchvision", "xgrammar"
_UNUSED_FOLDERS = "bin", "sglang/multimodal_gen", "sglang/test"

_EMPTY_PACKAGE = '''"""Not the real package: any name in it is an empty class or an empty module."""

import sys
from importlib.machinery import ModuleSpec


class _Anything(type):
    def __getattr__(cls, name):
        return _find(name)

    def __call__(cls, *_, **__):
        return cls

    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}


def _find(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything(name, (), {})


class _Submodules:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.startswith(f"{__name__}.") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _find


__getattr__, __version__ = _find, "0"
sys.meta_path.append(_Submodules())
'''
_RUN = '''"""The `unified-cache` command, on the packages beside this file."""

import os
import sys
from pathlib import Path

if sys.version_info[:2] != {version}:
    sys.exit("error: this bundle is for Python %d.%d. Build one with --python." % {version})
paths = os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parent / "packages")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.execv(sys.executable, [sys.executable, "-P", "-m", "unified_cache", *sys.argv[1:]])
'''


def gather(folder: Path, sglang: str, python: str) -> None:
    """Install the packages, at the versions that the tests run on."""
    env, packages = prepare(TESTED_SGLANG[0]), folder / "packages"
    tested = [str(site_packages(env))]
    pinned = [
        f"{name}=={next(iter(metadata.distributions(name=name, path=tested))).version}"
        for name in PACKAGES.split()
    ]
    wanted = [f"sglang=={sglang}", *pinned, *OVERLAY_PACKAGES, str(ROOT)]
    install(["--no-deps", "--target", str(packages), "--python-version", python, *wanted], env)
    for name in _UNUSED_FOLDERS:
        shutil.rmtree(packages / name, ignore_errors=True)
    for path in list((packages / "sglang").rglob("*.so")):  # stock's Rust tree, and the like
        path.unlink()
    for name in LEFT_EMPTY:
        (packages / name).mkdir()
        (packages / name / "__init__.py").write_text(_EMPTY_PACKAGE)
    (folder / "run.py").write_text(_RUN.format(version=tuple(map(int, python.split(".")))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="the .tar.xz file to write")
    parser.add_argument("--sglang", choices=TESTED_SGLANG, default=TESTED_SGLANG[0])
    parser.add_argument(
        "--python",
        choices=("3.11", "3.12", "3.13"),
        default=".".join(platform.python_version_tuple()[:2]),
        help="the other machine's version (default: this one's)",
    )
    options = parser.parse_args()
    if not os.access(options.archive.absolute().parent, os.W_OK):
        parser.error(f"cannot write to {options.archive.absolute().parent}")
    with TemporaryDirectory() as folder:
        gather(Path(folder), options.sglang, options.python)
        with tarfile.open(options.archive, "w:xz") as archive:
            archive.add(folder, "bundle")
    size = options.archive.stat().st_size
    print(f"Wrote {options.archive}: {size / (1 << 20):.1f} MiB")
    if size >= MOST_BYTES:
        sys.exit(f"error: a bundle must stay under {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
