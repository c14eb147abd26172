"""The modules beside the user's script, which travel with its functions as the script's own code does."""

import importlib.util
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

import cloudpickle

from rowmill.errors import WorkerError

# cloudpickle's list is the whole process's, so this counts the running jobs that need each module in it.
_jobs = Counter[str]()
_counting = threading.Lock()


@contextmanager
def travelling(is_installed: Callable[[str], bool]) -> Iterator[None]:
    """A package that the workers have is taken from there. A lone file never is: theirs may be an older one."""
    folder = Path(sys.path[0]).absolute() if sys.path else Path.cwd()
    with ExitStack() as registered:
        for name, module in list(sys.modules.items()):
            if "." in name or name in ("rowmill", "__main__", *_registered_by_others()):
                continue
            settings = getattr(module, "__dict__", {})
            is_file = settings.get("__file__") == str(folder / f"{name}.py")
            if is_file or (str(folder / name) in list(settings.get("__path__") or ()) and not is_installed(name)):
                registered.enter_context(_by_value(module))
        yield


def _registered_by_others() -> set[str]:
    with _counting:
        return set(cloudpickle.list_registry_pickle_by_value()) - set(+_jobs)


@contextmanager
def _by_value(module: ModuleType) -> Iterator[None]:
    with _counting:
        cloudpickle.register_pickle_by_value(module)
        _jobs[module.__name__] += 1
    try:
        yield
    finally:
        with _counting:
            _jobs[module.__name__] -= 1
            if not _jobs[module.__name__]:
                cloudpickle.unregister_pickle_by_value(module)


def advice() -> str:
    """For an error about something that cannot be pickled."""
    if not (names := ", ".join(sorted(+_jobs))):
        return ""
    return f" A module beside the script ({names}) travels whole if the function names it; import single names from it."


def require_package(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise WorkerError(f"It has no package {name}.")
