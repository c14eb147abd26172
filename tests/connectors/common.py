from pathlib import Path

import rowmill as rm
from tests.helpers import snapshot


def push(data, *steps, **options):
    return rm.Pusher(**options).always(*steps).push(data)


def visible_files(folder):
    """The bytes of each file under the folder, by relative name, without the hidden states."""
    named = {str(Path(name).relative_to(folder)): content for name, content in snapshot(folder).items()}
    return {name: content for name, content in named.items() if ".rowmill-" not in name}
