"""Starting, stopping and restarting a Java server that listens on loopback alone."""

import ipaddress
import random
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import psutil

from services.jars import UnavailableError, program

HOST = "127.0.0.1"
# Below the range that systems take outgoing ports from, so that no client takes a port while its server restarts.
PORTS = range(15_000, 32_000)
# Without the attach mechanism, no tool can make the server open a JMX port later.
LOCAL_ONLY = ["-Djava.net.preferIPv4Stack=true", "-XX:+DisableAttachMechanism", "-XX:-UsePerfData"]
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
        return True


def free_ports(count: int) -> list[int]:
    # SystemRandom, because tests seed the shared generator, and two of them would choose the same ports.
    return [port for port in random.SystemRandom().sample(PORTS, count + 50) if is_free(port)][:count]


def java(jars: Path, main: str, *arguments: str, heap: str = "512m", options: Sequence[str] = QUICK_START) -> list[str]:
    return [program("java"), f"-Xmx{heap}", *LOCAL_ONLY, *options, "-cp", f"{jars}/*", main, *arguments]


class Server:
    """A server's processes and its folder. It can be stopped and started again on the same ports and data.

    A subclass implements `launch`, which calls `run` for each process and `wait_until` it serves.
    """

    name: str
    address: str
    """What a user passes to rowmill, up to the topic or table."""

    def __init__(self, folder: Path, ports: Sequence[int]) -> None:
        self.folder = folder
        self.ports = list(ports)
        self.log = folder / "server.log"
        self.processes: list[subprocess.Popen[bytes]] = []

    def launch(self) -> None:
        raise NotImplementedError

    def start(self) -> Self:
        if taken := [port for port in self.ports if not is_free(port)]:
            raise UnavailableError(f"{self.name} needs port {taken[0]} of {HOST}, which another program is using.")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.launch()
            self.assert_loopback_only()
        except BaseException:
            self.stop(kill=True)
            raise
        return self

    def stop(self, kill: bool = False) -> None:
        """End the processes, last first. With `kill` they get no chance to tidy up, as in a crash."""
        while self.processes:
            process = self.processes.pop()
            if not kill:
                process.terminate()
            try:
                process.wait(0 if kill else 30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def restart(self, kill: bool = False) -> None:
        self.stop(kill)
        self.start()

    def run(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes.append(process)
        return process

    def wait_until(self, is_ready: Callable[[], bool], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not is_ready():
            if time.monotonic() > deadline or any(process.poll() is not None for process in self.processes):
                ending = self.log.read_text(errors="replace")[-3000:]
                raise UnavailableError(f"{self.name} did not start. The end of {self.log}:\n{ending}")
            time.sleep(0.05)

    def listening(self) -> set[tuple[str, int]]:
        """The address and port of every socket on which the server can be reached, TCP and UDP."""
        return {
            (each.laddr.ip, each.laddr.port)
            for process in self.processes
            if process.poll() is None
            for each in psutil.Process(process.pid).net_connections("inet")
            if each.laddr and not each.raddr and each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
        }

    def is_listening(self, *ports: int) -> bool:
        return set(ports) <= {port for _, port in self.listening()}

    def assert_loopback_only(self) -> None:
        exposed = [(host, port) for host, port in self.listening() if not ipaddress.ip_address(host).is_loopback]
        assert not exposed, f"{self.name} can be reached from other machines, at {exposed}"

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
