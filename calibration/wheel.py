"""The pinned wheel that holds NVIDIA's measurements. It is a data source, never imported."""

import hashlib
import io
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

REQUIREMENT = "aiconfigurator-core==0.12.0"
SHA256 = "aadc4aad0a00bf8a61c477c62bef43de479849c3aa0b1c3078068e08309eccc4"
CACHE = Path(__file__).parent.parent / "out" / "wheel"


def open_wheel(path: str | Path | None = None) -> zipfile.ZipFile:
    """Open the wheel at `path`, or download it once. Its hash is checked either way."""
    if path is None:
        if not any(CACHE.glob("*.whl")):
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:"]
            target = ["--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
            command = [sys.executable, "-m", "pip", *download, *target, f"--dest={CACHE}"]
            subprocess.run([*command, REQUIREMENT], check=True)
        path = next(CACHE.glob("*.whl"))
    with Path(path).open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if digest != SHA256:
        raise SystemExit(f"{path} has SHA-256 {digest}, but {REQUIREMENT} has {SHA256}")
    return zipfile.ZipFile(path)


def raw_rows(wheel: zipfile.ZipFile, folder: str, file: str) -> pa.Table:
    """One of the tables in a GPU's folder, with NVIDIA's own columns."""
    name = f"aiconfigurator_core/systems/data/{folder}/{file}_perf.parquet"
    return pq.read_table(io.BytesIO(wheel.read(name)))
