"""Fetching a server's jars with Maven."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

HOME = Path(__file__).resolve().parent.parent / ".services"
COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"
POM = """<project><modelVersion>4.0.0</modelVersion>
<groupId>local</groupId><artifactId>{name}</artifactId><version>0</version>
<dependencies>{dependencies}</dependencies></project>
"""
DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>{}</dependency>"
EXCLUSION = "<exclusions><exclusion><groupId>{}</groupId><artifactId>*</artifactId></exclusion></exclusions>"


class UnavailableError(Exception):
    """A server cannot be run on this machine."""


def program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise UnavailableError(f"{name} is not on PATH. Run scripts/install-java.sh, or install Java 25 and Maven.")
    return path


def format_dependency(artifact: str, overridden_group: str | None) -> str:
    group, artifact_id, version = artifact.split(":")
    exclusion = "" if overridden_group in (None, group) else EXCLUSION.format(overridden_group)
    return DEPENDENCY.format(group, artifact_id, version, exclusion)


def fetch(name: str, *artifacts: str, overridden_group: str | None = None) -> Path:
    """The directory with each `group:artifact:version` and its dependencies. The first call downloads them.

    The jars of `overridden_group` come only from the `artifacts` of that group, whatever versions the others declare.
    """
    dependencies = "".join(format_dependency(artifact, overridden_group) for artifact in artifacts)
    pom = POM.format(name=name, dependencies=dependencies)
    folder = HOME / f"{name}-{hashlib.sha256(pom.encode()).hexdigest()[:8]}"
    jars, partial = folder / "jars", folder / "partial"
    if jars.exists():
        return jars
    folder.mkdir(parents=True, exist_ok=True)
    # One lock for all servers, because two runs of Maven must not fill its local repository at once.
    with (HOME / "fetch.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.exists():
            shutil.rmtree(partial, ignore_errors=True)
            (folder / "pom.xml").write_text(pom)
            command = [program("mvn"), "-B", "-q", COPY_DEPENDENCIES, "-DincludeScope=runtime"]
            done = subprocess.run(
                [*command, f"-DoutputDirectory={partial}"], cwd=folder, capture_output=True, text=True
            )
            if done.returncode:
                raise UnavailableError(f"Maven could not fetch {name}:\n{(done.stdout + done.stderr)[-2000:]}")
            partial.rename(jars)
    return jars
