"""From the Debian package alone, and from a clone. These download from Debian's mirror and from pip's index."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from own_daemon import BUILD, REPOSITORY

pytestmark = pytest.mark.long
HERE = Path(__file__).parent


def run(*command, **options):
    subprocess.run(command, check=True, **options)


@pytest.fixture(scope="module")
def work():
    # The emulated host can write below /tmp only.
    with tempfile.TemporaryDirectory(prefix="forkd-deb.", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def deb(work):
    run(REPOSITORY / "tools/build-deb", work)
    return next(work.glob("forkd_*.deb"))


def make_debian(root, *packages):
    """A minimal one, from this machine's mirror. It takes root to make it."""
    fields = "$(REPO_URI) $(CODENAME) $(COMPONENT) $(ORIGIN)"
    targets = subprocess.check_output(
        ["apt-get", "indextargets", "--format", fields, "Created-By: Packages"], text=True
    )
    sources = {f"deb {line.removesuffix(' Debian')}" for line in targets.splitlines() if line.endswith(" main Debian")}
    options = ["--mode=root", "--variant=apt", "--hook-dir=/usr/share/mmdebstrap/hooks/file-mirror-automount"]
    options += [f"--include={package}" for package in ("mount", *packages)]
    run("unshare", "--mount", "mmdebstrap", *options, "bookworm", root, *sorted(sources))
    return root


def run_inside(root, *command):
    """The mounts and all processes end with the namespaces."""
    enter = 'mount --rbind "$0" "$0"; cd "$0"; mount --rbind /dev dev; mount --rbind /sys sys; mount -t proc proc proc'
    enter += '; pivot_root . mnt; umount -l /mnt; exec env -i HOME=/root PATH=/usr/bin:/usr/sbin "$@"'
    run("unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec", enter, root, *command)


@pytest.fixture(scope="module")
def root(work, deb):
    return make_debian(work / "root", deb, "qemu-system-x86", "systemd", "udev")


def test_lintian_finds_nothing(work, deb):
    run("lintian", "--allow-root", "--fail-on", "error,warning", *work.glob("*.deb"))


def test_the_package_alone_builds_base_and_runs_it(root):
    shutil.copy(HERE / "first_run.sh", root)
    run_inside(root, "/first_run.sh")


def test_the_service_keeps_sandboxes_across_a_restart(root, deb):
    """On the emulated host, which has cgroup v2 and is thrown away, with the root's own systemd."""
    shutil.copy(HERE / "under_systemd.sh", root)
    shutil.copy(deb, root / "forkd.deb")
    run(BUILD / "bin/forkd-emulated-host", HERE / "boot_systemd.sh", root, "/under_systemd.sh")


def test_the_readme_takes_an_ordinary_user_from_a_clone_to_a_sandbox(work):
    root = make_debian(work / "new", "sudo", "git")
    run("git", "clone", "--quiet", f"file://{REPOSITORY}", root / "etc/skel/forkd")
    (root / "etc/sudoers.d/new").write_text("new ALL=(ALL) NOPASSWD: ALL\n")
    run_inside(root, "useradd", "--create-home", "--shell", "/bin/bash", "new")
    run_inside(root, "su", "--login", "new", "--command", "cd forkd && tests/python/packages/new_user.sh")


@pytest.mark.parametrize("protobuf", ["protobuf", "protobuf==4.21.*"])
def test_pip_installs_from_a_git_url_with_no_compiler_or_protoc(installed_daemon, tmp_path, protobuf):
    run("/usr/bin/python3", "-m", "venv", tmp_path)
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    url = f"git+file://{REPOSITORY}#subdirectory=client"
    run("env", f"PATH={tmp_path}/bin", "pip", "install", "--quiet", url, protobuf)
    program = "import forkd, sys\nwith forkd.Client(sys.argv[1]).sandbox('probe') as s: print(s.run(['ping']).text)"
    assert subprocess.check_output([tmp_path / "bin/python", "-c", program, installed_daemon.socket]) == b"pong\n\n"
