"""`python -m services [kafka] [hbase]` runs the servers on their usual ports until Ctrl-C."""

import argparse
import importlib
import signal
import sys
import time
from contextlib import ExitStack, suppress

from services.jars import HOME, UnavailableError

SERVERS = {"kafka": "Kafka", "hbase": "HBase"}


def serve(names: list[str]) -> None:
    with ExitStack() as running:
        servers = []
        for name in names:
            module = importlib.import_module(f"services.{name}")
            server = getattr(module, SERVERS[name])(HOME / "data" / name, module.USUAL_PORTS)
            print(f"Starting {server.name}, with its data in {server.folder}", flush=True)
            servers.append(running.enter_context(server))
            print(f"{server.name} is at {server.address}", flush=True)
        print("Press Ctrl-C to stop.", flush=True)
        while not (ended := [each for each in servers if any(p.poll() is not None for p in each.processes)]):
            time.sleep(0.5)
        raise UnavailableError(f"{ended[0].name} has stopped. See {ended[0].log}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m services", description="Run Kafka and HBase on 127.0.0.1.")
    parser.add_argument("names", nargs="*", metavar="SERVER", help="kafka or hbase; both by default")
    names = parser.parse_args().names or list(SERVERS)
    if unknown := [name for name in names if name not in SERVERS]:
        parser.error(f"there is no server {unknown[0]!r}; choose from {', '.join(SERVERS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            serve(names)
    except UnavailableError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
