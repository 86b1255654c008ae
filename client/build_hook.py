"""Derives three parts of the package whenever it is built, so that they cannot fall behind their sources.

forkd/schema.binpb and forkd/proto.pyi come from ../proto/api.proto. forkd/sync is forkd/aio without `async` and
`await`. A source distribution holds all three, since it has no ../proto.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import unasync
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
DERIVED = ("forkd/sync", "forkd/proto.pyi", "forkd/schema.binpb")
IN_SOURCE_DISTRIBUTION = (HERE / "PKG-INFO").exists()


def project_version() -> str:
    source = HERE / "PKG-INFO" if IN_SOURCE_DISTRIBUTION else HERE.parent / "CMakeLists.txt"
    found = re.search(r"^(?:Version:|project\(forkd VERSION) ([0-9.]+)", source.read_text(), re.MULTILINE)
    if found is None:
        raise RuntimeError(f"{source} names no version")
    return found[1]


def protoc(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *arguments], check=True, cwd=HERE.parent)


def derive_schema(package: Path) -> None:
    """Joins api.proto and its imports into one file, so that all messages are in one module."""
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "files")
        protoc("-I.", "--include_imports", f"--descriptor_set_out={files}", "proto/api.proto")
        joined = FileDescriptorProto(name="forkd.proto", package="forkd.proto", syntax="proto3")
        for part in FileDescriptorSet.FromString(files.read_bytes()).file:
            joined.message_type.extend(part.message_type)
            joined.enum_type.extend(part.enum_type)
        (package / "schema.binpb").write_bytes(joined.SerializeToString())

        files.write_bytes(FileDescriptorSet(file=[joined]).SerializeToString())
        protoc(f"--descriptor_set_in={files}", f"--pyi_out={folder}", joined.name)
        stub = Path(folder, "forkd_pb2.pyi").read_text()
    # protoc leaves the parameters of Mapping open, and lets a field called `bytes` hide the type.
    head = '# mypy: disable-error-code="type-arg"\nimport builtins as _builtins\n'
    (package / "proto.pyi").write_text(head + re.sub(r"(\w: |\[)bytes\b", r"\1_builtins.bytes", stub))


def derive_blocking_api(package: Path) -> None:
    source, target = HERE / "forkd/aio", package / "sync"
    shutil.rmtree(target, ignore_errors=True)
    rule = unasync.Rule(f"{source}/", f"{target}/", additional_replacements={"_asyncio_runtime": "_thread_runtime"})
    unasync.unasync_files([str(file) for file in source.glob("*.py")], [rule])


class Hook(BuildHookInterface):  # type: ignore[type-arg]  # Its parameters differ between versions.
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        root = HERE if IN_SOURCE_DISTRIBUTION or version == "editable" else Path(self._scratch.name)
        if not IN_SOURCE_DISTRIBUTION:
            (root / "forkd").mkdir(exist_ok=True)
            derive_schema(root / "forkd")
            derive_blocking_api(root / "forkd")
        if version != "editable":
            build_data["force_include"].update({str(root / name): name for name in DERIVED})

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
