"""phisdk as users install it, run outside the checkout."""

import json
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.installing import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.models]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT)
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_real_model_runs(source, tmp_path):
    pytest.importorskip("transformers")
    venv.create(tmp_path / "env", with_pip=True)
    python, phisdk = (tmp_path / "env" / "bin" / name for name in ("python", "phisdk"))
    run(python, "-m", "pip", "install", source(tmp_path))

    # The core and its plugins work with neither torch nor triton.
    backends = json.loads(run(phisdk, "devices", "--json", cwd=tmp_path))["backends"]
    assert {row["name"] for row in backends if row["available"]} == {"cpu", "sim", "sim_xpu"}
    run(phisdk, "new-plugin", "acme", cwd=tmp_path)
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    assert not any((packages / name).exists() for name in ("plugins", "triton_kernels", "torch"))

    # Borrowing torch and transformers saves downloading them again.
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    found = run(python, "-c", "import phisdk; print(phisdk.__file__)", cwd=tmp_path)
    assert found.startswith(str(packages))
    for place in ("sim", "gpu_interp"):
        report = json.loads(run(phisdk, "run", MODEL, "--place", place, "--json", cwd=tmp_path))
        assert report["difference"] <= 1e-4
        assert report["fallbacks"] == {}
