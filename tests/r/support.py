import functools
import shutil
import subprocess

import rowmill as rm
from services.testing import skip_or_fail

REQUIRED_PACKAGES = ("Rserve", "bit64", "e1071", "gbm", "mgcv", "randomForest", "ranger", "rpart")


@functools.cache
def _fault():
    if shutil.which("Rscript") is None:
        return "there is no Rscript on the PATH"
    loading = f"for (name in c{REQUIRED_PACKAGES}) find.package(name)"
    done = subprocess.run(["Rscript", "-e", loading], capture_output=True, text=True)
    return done.stderr.strip() if done.returncode else None


def require_r():
    if fault := _fault():
        skip_or_fail(f"R cannot start ({fault}); see scripts/install-r.sh")


def rscript(code):
    done = subprocess.run(["Rscript", "-"], input=code, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def through(step, data, *, parallel=None, **options):
    """The rows after the step, and the report."""
    out = rm.collect()
    pusher = rm.Pusher(**options).always(step, out)
    report = (pusher.parallel(parallel) if parallel else pusher).push(data)
    return out.frame, report
