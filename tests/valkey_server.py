"""A real Valkey or Redis server on loopback, for tests and benchmarks."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


class ValkeyServer:
    """Runs within `with`. After `kill`, `start` brings it back, empty, at the same `url`."""

    def __init__(self, *options):
        self.options, self.process = options, None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"valkey://127.0.0.1:{self.port}"

    def start(self):
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        with tempfile.NamedTemporaryFile() as log:
            self.process = subprocess.Popen([*command, *self.options], stdout=log, stderr=log)
            deadline, said = time.monotonic() + 30, b""
            # Its own word, since a connection could reach someone who took the port first.
            while b"ready to accept connections" not in said.lower():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError(f"{PROGRAM} did not start: {said.decode()}")
                time.sleep(0.005)
                said = Path(log.name).read_bytes()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        """Makes it silent, with its connections open."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
