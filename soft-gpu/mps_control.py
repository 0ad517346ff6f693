#!/usr/bin/env python3
"""Stands in for NVIDIA's MPS control daemon, its front end and its server.

All speak in packets, over two sockets in CUDA_MPS_PIPE_DIRECTORY. A client says `client` at `control`, which starts a
server if there is none, and then stays connected to `server`. Each number that it hears is a CUDA result; a number that
it says is a fault, which the server passes on to all its clients.

SOFT_MPS_SERVERS_MAX limits how many servers the machine can have, as an exclusive compute mode does.
"""

import fcntl
import os
import select
import signal
import socket
import struct
import sys

PIPES = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
CONNECTION_FAILED, NOT_READY, TERMINATED = "805", "807", "810"


def log(name: str, message: str) -> None:
    """To standard output, as NVIDIA's daemon does in the foreground."""
    os.write(1, f"[{name} {os.getpid()}] {message}\n".encode())


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{PIPES}/{name}.new")
    listener.listen(64)
    os.rename(f"{PIPES}/{name}.new", f"{PIPES}/{name}")
    return listener


def say(line: socket.socket, message: str) -> None:
    try:
        line.send(f"{message}\n".encode())
    except OSError:
        pass  # Its end is noticed when it is next read.


def hear(line: socket.socket) -> str:
    try:
        return line.recv(4096).decode()
    except OSError:
        return ""


class Server:
    def __init__(self, daemon: socket.socket) -> None:
        self.daemon = daemon
        self.clients: dict[socket.socket, int] = {}
        self.faulted = False

    def run(self, listener: socket.socket) -> None:
        while True:
            ready = select.select([*self.clients, listener, self.daemon], [], [])[0][0]
            if ready is listener:
                self.accept(listener.accept()[0])
            elif ready is not self.daemon:
                self.hear_client(ready)
            elif command := hear(ready).split():
                say(ready, self.obey(command))
            else:
                return

    def accept(self, line: socket.socket) -> None:
        say(line, NOT_READY if self.faulted else "0")
        if not self.faulted:
            self.clients[line] = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]

    def hear_client(self, line: socket.socket) -> None:
        if fault := hear(line):
            log("server", f"Handling a fatal GPU error. The triggering process is {self.clients[line]}.")
            self.faulted = True
            for client in self.clients:
                say(client, fault)
        else:
            log("server", f"Client {self.clients.pop(line)} has exited.")
            self.faulted &= bool(self.clients)

    def obey(self, command: list[str]) -> str:
        if command[0] == "get_client_list":
            return "\n".join(map(str, self.clients.values()))
        lines = [line for line, pid in self.clients.items() if str(pid) == command[2]]
        for line in lines:
            say(line, TERMINATED)
        return "0" if lines else "1"


class Daemon:
    def __init__(self) -> None:
        self.server: tuple[int, socket.socket] | None = None

    def run(self) -> None:
        listener = listen("control")
        while True:
            with listener.accept()[0] as line:
                command = hear(line).split() or [""]
                if self.server and os.waitpid(self.server[0], os.WNOHANG)[0]:
                    self.server = None
                answer = self.obey(command, [line, listener])
                log("control", f"Cmd:{' '.join(command)}")
                say(line, answer)
                if command[0] == "quit":
                    return

    def obey(self, command: list[str], inherited: list[socket.socket]) -> str:
        match command:
            case ["client"]:
                return "0" if self.server or self.start_server(inherited) else CONNECTION_FAILED
            case ["get_server_list"]:
                return str(self.server[0]) if self.server else ""
            case ["get_client_list", pid] | ["terminate_client", pid, _]:
                if not self.server or pid != str(self.server[0]):
                    return f"Server {pid} not found"
                say(self.server[1], " ".join(command))
                return hear(self.server[1])
            case ["quit"] | ["quit", "-t", _]:
                if self.server:
                    os.kill(self.server[0], signal.SIGKILL)
                    os.waitpid(self.server[0], 0)
                return ""
        return "Invalid command"

    def start_server(self, inherited: list[socket.socket]) -> bool:
        for place in range(int(os.environ.get("SOFT_MPS_SERVERS_MAX", "64"))):
            with open(f"{os.environ['SOFT_GPU_DIR']}/server-{place}", "w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                (ours, theirs), listener = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET), listen("server")
                if pid := os.fork():
                    self.server = pid, ours
                    return True
                for line in [ours, *inherited]:
                    line.close()
                Server(theirs).run(listener)
                os._exit(0)
        return False


def front_end() -> None:
    for command in sys.stdin:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
            if line.connect_ex(f"{PIPES}/control"):
                sys.exit("Cannot find MPS control daemon process")
            say(line, command)
            if answer := hear(line).strip():
                print(answer)


if sys.argv[1:] == ["-f"]:
    Daemon().run()
else:
    front_end()
