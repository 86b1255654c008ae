"""The golden snapshots that tests/linux/golden_snapshots.h describes, for the tests that are written in Python."""

import subprocess
from pathlib import Path


def unpack_linux_snapshots(build: Path, state_dir: Path) -> None:
    """Creates a daemon's state folder that has `base`, the default image, with no warm pool."""
    # This returns at once if the archive is up to date.
    subprocess.run([build / "bin/linux_test", "[snapshots]"], check=True)
    state_dir.mkdir()
    subprocess.run(["tar", "--extract", "--file", build / "linux-snapshots.tar", "--directory", state_dir], check=True)
