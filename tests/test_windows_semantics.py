"""Windows' file rules, enforced on Linux: a memory-mapped file cannot be renamed or deleted."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import synthfundus
from synthfundus.runtime.device import select_device

ROOT = Path(__file__).parents[1]
STORED_DIRECTORY = ROOT / "tests/stored/2"


@pytest.fixture
def mapped_file_operations(monkeypatch):
    """The paths that were replaced or deleted while this process had them memory-mapped."""
    maps, violations = Path("/proc/self/maps"), []
    if not maps.exists():
        pytest.skip("needs Linux's list of memory-mapped files")
    replace, unlink = os.replace, os.unlink

    def record_if_mapped(path, dir_fd=None):
        parent = "" if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}").readlink()
        if f"{Path(parent, path).resolve()}\n" in maps.read_text():
            violations.append(Path(path).name)

    def checked_replace(source, destination):
        record_if_mapped(source)
        record_if_mapped(destination)
        replace(source, destination)

    def checked_unlink(path, *, dir_fd=None):
        record_if_mapped(path, dir_fd)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "replace", checked_replace)
    monkeypatch.setattr(os, "unlink", checked_unlink)
    return violations


@pytest.mark.parametrize(
    "options", [{"from_": STORED_DIRECTORY / "model"}, {"recipe": "smoke", "dry_run": True}]
)
def test_training_never_replaces_or_deletes_a_mapped_file(mapped_file_operations, options):
    names = "grader", "denoiser", "student", "discriminator"
    settings = {f"{name}.schedule.steps": 2 for name in names}
    settings |= {f"{name}.sampling_rounds": 2 for name in names[2:]} | {"denoiser.cached_views": 2}
    synthfundus.train(STORED_DIRECTORY / "data", settings=settings, **options)
    assert mapped_file_operations == []


def test_peak_memory_needs_no_resource_module(monkeypatch):
    device_context = select_device()
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr("synthfundus.runtime.device.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(peak_wset=123))
    assert device_context.get_peak_memory()["memory_bytes"] == 123


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a Git checkout")
def test_the_repository_has_no_symlink():
    entries = subprocess.check_output(["git", "ls-files", "--stage"], cwd=ROOT, text=True)
    assert not [entry for entry in entries.splitlines() if entry.startswith("120000")]
