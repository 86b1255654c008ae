"""A daemon for tests, with a state folder and a socket of its own."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from signal import SIGTERM

from waiting import HANG_LIMIT, eventually

import forkd

REPOSITORY = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FORKD_BUILD", REPOSITORY / "build"))


class OwnDaemon:
    def __init__(self, host: str, config: str = "", programs: Path = BUILD / "bin") -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="forkd.", dir=os.environ.get("TMPDIR", "/var/tmp")))
        self.socket = self.folder / "socket"
        self.programs = programs
        (self.folder / "config.toml").write_text(config)
        self._command = [programs / "forkd", "--host", host, "--config", self.folder / "config.toml"]
        self._command += ["--state-dir", self.folder / "state", "--socket", self.socket]
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "OwnDaemon":
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def start(self, on_stop: str = "remove") -> None:
        self.stop()
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen([*self._command, "--on-stop", on_stop], stdout=log, stderr=log)
        eventually(self._answers)

    def stop(self, signal: int = SIGTERM) -> None:
        if self._process is not None:
            self._process.send_signal(signal)
            self._process.wait(HANG_LIMIT)
            self._process = None

    def forkctl(self, *arguments: str) -> str:
        command = [self.programs / "forkctl", "--socket", self.socket, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=self.folder).stdout

    def _answers(self) -> bool:
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            with forkd.Client(self.socket) as client:
                return bool(client.status().version)
        except (forkd.UnavailableError, forkd.PermissionDeniedError):
            return False
