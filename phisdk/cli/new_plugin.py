"""Write a working, installable plugin into ./NAME, whose backend is NAME."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import shlex
import shutil
from pathlib import Path
from string import Template

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.place import BACKEND_NAME
from phisdk.dispatch.backend import API_VERSION
from phisdk.dispatch.discovery import backends

_TEMPLATE = Path(__file__).with_name("template")
_KINDS = {"kernels": ("plugin.py.in", ""), "onnx": ("onnx_plugin.py.in", "[onnx]")}
"""Each kind's module, and the extra of phisdk that it needs."""
_FILES = {
    "pyproject.toml.in": "pyproject.toml",
    "tox.ini.in": "tox.ini",
    "README.md.in": "README.md",
    "gitignore.in": ".gitignore",
    "test_conformance.py.in": "tests/test_conformance.py",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the backend's name, such as acme")
    parser.add_argument(
        "--kind",
        choices=_KINDS,
        default="kernels",
        help="kernels: memory and a kernel for each op (the default); onnx: an ONNX compiler",
    )


def run(args: argparse.Namespace) -> int:
    name, sdk = _checked(args.name), _sdk_requirement()
    module, extra = _KINDS[args.kind]
    words = {
        "extra": extra,
        "name": name,
        "Device": name.title().replace("_", "") + "Device",
        "distribution": "-".join(filter(None, ["phisdk", *name.split("_")])),
        "api": API_VERSION,
        "version": importlib.metadata.version("phisdk"),
        "sdk": sdk,
        "quoted_sdk": shlex.quote(sdk),
    }
    files = {
        Template(target).substitute(words): Template(
            (_TEMPLATE / source).read_text("utf-8")
        ).substitute(words)
        for source, target in ({module: "phisdk_$name.py"} | _FILES).items()
    }
    _write(Path(name), files)
    if args.json:
        print(json.dumps({"backend": name, "folder": name, "files": list(files)}, indent=2))
    else:
        print(f"Wrote {name}/phisdk_{name}.py, with its packaging and tests. Next:\n")
        print(f"    cd {name}\n    pip install -e .\n    phisdk conform {name}")
    return 0


def _checked(typed: str) -> str:
    name = typed.strip().lower()
    if not BACKEND_NAME.fullmatch(name) or name.endswith("_"):
        raise InvalidArgumentError(
            f"{typed!r} cannot name a backend: use up to 64 letters, digits and underscores, "
            "starting with a letter and not ending with an underscore, such as acme_npu2"
        )
    if name in backends() or importlib.util.find_spec(f"phisdk_{name}"):
        raise InvalidArgumentError(f"the name {name} is taken by something already installed")
    return name


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.mkdir()
    except FileExistsError:
        raise InvalidArgumentError(f"./{folder} already exists, and was left as it is") from None
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text, "utf-8")
    except BaseException:
        shutil.rmtree(folder)
        raise


def _sdk_requirement() -> str:
    """Where this phisdk came from, so that tox tests against the same one."""
    record = importlib.metadata.distribution("phisdk").read_text("direct_url.json")
    origin = json.loads(record or "{}")
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        return f"phisdk @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"phisdk @ {url}" if url else "phisdk"
