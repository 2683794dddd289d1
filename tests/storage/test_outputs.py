import pytest

from synthfundus import UserError
from synthfundus.storage.atomic_io import read_json, write_atomically, write_json
from synthfundus.storage.manifests import ReportManifest
from synthfundus.storage.outputs import (
    finalize_output,
    lock_output_directory,
    read_manifest,
    verify_files,
)
from synthfundus.storage.workspace import Workspace


@pytest.fixture
def report(tmp_path):
    directory = tmp_path / "report"
    with lock_output_directory(directory, "report", "a") as header:
        (directory / "table").write_text("intact")
        finalize_output(directory, header, [directory / "table"], ReportManifest())
    return directory


def test_a_directory_with_user_files_is_not_modified(tmp_path):
    (tmp_path / "manifest.json").write_text("mine")
    with (
        pytest.raises(UserError, match="did not create"),
        lock_output_directory(tmp_path, "set", "a"),
    ):
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_directory_has_one_writer_and_one_fingerprint(tmp_path):
    with (
        lock_output_directory(tmp_path, "report", "a"),
        pytest.raises(UserError, match="Another command"),
        lock_output_directory(tmp_path, "report", "a"),
    ):
        pass
    with lock_output_directory(tmp_path, "report", "c"):  # The first run stored nothing.
        (tmp_path / "table").write_text("partial result")
    with (
        pytest.raises(UserError, match="other settings"),
        lock_output_directory(tmp_path, "report", "b"),
    ):
        pass
    with pytest.raises(UserError, match="unfinished"):
        read_manifest(tmp_path, ReportManifest)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(path) as temporary_path:
        temporary_path.write_text("ne")
        raise OSError("full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_verify_files_names_a_corrupt_file(report):
    manifest = read_manifest(report, ReportManifest)
    verify_files(report, manifest)
    (report / "table").write_text("truncated")
    with pytest.raises(UserError, match="table is missing or corrupt"):
        verify_files(report, manifest)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"files": {"../table": ""}}, "points outside"),
        ({"format_version": 99}, "upgrade synthfundus"),
        ({"files": 3}, "invalid manifest"),
        ({"kind": "set"}, "is not a report"),
    ],
)
def test_read_manifest_rejects_invalid_content(report, changes, message):
    write_json(report / "manifest.json", read_json(report / "manifest.json") | changes)
    with pytest.raises(UserError, match=message):
        read_manifest(report, ReportManifest)


def test_the_latest_output_is_found_after_the_workspace_moves(tmp_path, capsys):
    original = Workspace(tmp_path / "before")
    directory = original.get_output_directory("model", "first", None)
    directory.mkdir(parents=True)
    original.set_latest("model", directory)
    moved = Workspace(original.root.rename(tmp_path / "after"))
    expected = moved.root / "models/first"
    assert moved.find_output("model", None) == moved.find_output("model", "first") == expected
    assert "Using the latest model" in capsys.readouterr().err
