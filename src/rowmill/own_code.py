"""Tells one build of rowmill from another, which its version number alone may not."""

import hashlib
from pathlib import Path


def code_digest(*patterns: str) -> str:
    """Of the package's files with such names, or of all its code."""
    folder, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted(path for pattern in patterns or ("*.py", "*.R") for path in folder.rglob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
