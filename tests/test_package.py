"""The package as a whole: its size, its import, its demonstration and its installation."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tikhojax as tj
from tikhojax import __main__

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd=ROOT):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_packages_and_files_stay_small():
    for package in (ROOT / "tikhojax").glob("_[a-z]*/"):
        assert len(list(package.glob("*.py"))) <= 16, package
    for source in (ROOT / "tikhojax").rglob("*.py"):
        assert len(source.read_text("utf-8").splitlines()) <= 450, source


def test_the_architecture_page_shows_every_package():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    names = [path.stem for path in (ROOT / "tikhojax").iterdir() if path.is_dir() or path.suffix == ".py"]
    assert [name for name in names if f"`{name}`" not in page and "__" not in name] == []


def test_importing_changes_no_setting_and_touches_no_device():
    """With a platform that does not exist, the first use of a device raises."""
    code = """
import sys, jax
jax.config.update("jax_platforms", "absent")
before = dict(jax.config.values)
import tikhojax
assert dict(jax.config.values) == before
print(sorted({"lineax", "sklearn", "matplotlib", "tqdm", "pandas"} & set(sys.modules)))
"""
    assert run(sys.executable, "-c", code).strip() == "[]"


def test_the_first_import_may_be_inside_jit():
    code = """
import jax

@jax.jit
def fit(X):
    import tikhojax
    return tikhojax.ridge(X, [2.0], 1.0).coef

print(fit(jax.numpy.eye(1)).round(3), fit.__wrapped__([[1.0]]).round(3))
"""
    assert run(sys.executable, "-c", code).strip() == "[1.] [1.]"


def test_the_support_table_is_true():
    rows = [
        re.split(r"\s*\|\s*", line)[1:-1]
        for line in (ROOT / "docs/support.md").read_text("utf-8").splitlines()
    ]
    (_, *keywords), _, *table = [[cell.strip("`") for cell in row] for row in rows if len(row) > 8]
    for name, *marks in table:
        parameters = inspect.signature(getattr(tj, name)).parameters
        assert [keyword in parameters for keyword in keywords] == [mark == "✓" for mark in marks], name
    functions = {name: getattr(tj, name) for name in tj.__all__ if inspect.isfunction(getattr(tj, name))}
    assert {row[0] for row in table} == {
        name for name, f in functions.items() if "intercept" in inspect.signature(f).parameters
    }


def test_the_demonstration(capsys):
    __main__.main()
    printed = capsys.readouterr().out
    assert float(re.findall(r"against an SVD in float64: (\S+)", printed)[0]) < 3e-4
    scores = re.findall(r"picks lambda .* held-out R2 (\S+)", printed)
    assert len(scores) == 2 and all(0.35 < float(score) < 0.65 for score in scores)


@pytest.mark.skipif(not shutil.which("git") or not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_wheel_and_a_git_url_install_and_run_elsewhere(tmp_path):
    for module in ["pip", "build", "hatchling"]:
        pytest.importorskip(module)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    for name, source in {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
        run(*pip, "--target", tmp_path / name, source)
        code = "import tikhojax as tj; print(tj.__file__, tj.ridge([[1.0]], [2.0], [0, 1]).coef.ravel())"
        assert (
            run(sys.executable, "-c", code, cwd=tmp_path / name).strip()
            == f"{tmp_path / name}/tikhojax/__init__.py [2. 1.]"
        )
        assert (tmp_path / name / "tikhojax/py.typed").exists()
