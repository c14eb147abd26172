"""scripts/check-wheel.sh runs the same checks on a real installation."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from rowmill.errors import MissingExtraError, needs_extra
from tests import bare_install

HIDDEN = ["dask", "fsspec", "pandas", "thriftpy2", *(module for module, _ in bare_install.NEEDS.values())]


@pytest.mark.slow
def test_without_extras_the_main_job_runs_and_each_names_its_command(working_directory):
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({HIDDEN}))
runpy.run_path({bare_install.__file__!r}, run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", code, "100"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_extra_is_checked():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    assert set(bare_install.NEEDS) == set(project["optional-dependencies"]) - {"bench", "demo", "fuzz", "test"}


def test_the_packages_are_named_for_those_without_a_clone():
    with pytest.raises(MissingExtraError, match='pip install "python-calamine>='), needs_extra("excel", "A workbook"):
        raise ModuleNotFoundError
