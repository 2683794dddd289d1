import dataclasses
import itertools
import json
import shutil
import socket
from pathlib import Path

import datasets
import numpy as np
import pytest
import webdataset
from huggingface_hub import DatasetCard, snapshot_download
from stand_in_hub import DROP_CONNECTION, RATE_LIMIT_RESET_SECONDS, TOKEN, HttpError

import synthfundus
from synthfundus import UserError, generate, publish
from synthfundus.generation.results import record_evaluation
from synthfundus.generation.results_file import FAULT_VERDICT
from synthfundus.publishing.formats import FORMATS
from synthfundus.storage.cards import render_card

REPO = "researcher/eyes"


@pytest.fixture(scope="module")
def sets(model):
    """A set of five shards and one of two, with severities that JSON writes as 1.0 and 0.75."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("synthfundus.storage.shards.ROWS_PER_SHARD", 4)
        options = {"n": 18}, {"n": 6, "stage": 0.75}
        return [Path(generate(model=model, no_filter=True, **o)["path"]) for o in options]


def load_rows(source, **options):
    """Return the values that `datasets` reads, independent of the format."""
    loaded = datasets.load_dataset(str(source), split="train", **options)
    flat = (
        {"image": row["png"], "label": row["cls"], **row["json"]} if "png" in row else row
        for row in loaded
    )
    return [row | {"image": np.asarray(row["image"]).tobytes()} for row in flat]


def list_shards(files):
    return sorted(name for name in files if name.startswith("data/"))


def load_rows_at(commit):
    """Return the rows at `commit`, or None if it has no loadable set."""
    try:
        return load_rows(REPO, revision=commit, streaming=True)
    except FileNotFoundError:
        return None


@pytest.mark.parametrize("xet", [False, True], ids=["lfs", "xet"])
@pytest.mark.parametrize("format", FORMATS)
def test_published_set_round_trips(hub, sets, format, xet, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", not xet)
    hub.xet = xet
    result = publish(sets[0], repo=REPO, format=format)
    assert hub.repos[REPO].private
    assert len(hub.repos[REPO].commits) == 2
    assert any("xorbs" in path for _, path in hub.requests) == xet
    assert set(hub.repos[REPO].get_files()) == {".gitattributes", *result["files"]}
    assert load_rows(REPO) == load_rows(REPO, streaming=True) == load_rows(sets[0])


def test_webdataset_client_reads_the_same_values(hub, sets):
    publish(sets[1], repo=REPO, format="webdataset")
    shards = sorted(map(str, Path(snapshot_download(REPO, repo_type="dataset")).rglob("*.tar")))
    loaded = webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8")
    assert [
        {"image": s["png"].tobytes(), "label": s["cls"], **s["json"]} for s in loaded
    ] == load_rows(sets[1])


@pytest.mark.parametrize("limit", [100, 2], ids=["one commit", "many commits"])
def test_replacement_is_atomic_for_readers(hub, sets, limit, monkeypatch):
    monkeypatch.setattr("synthfundus.publishing.hub.MAX_FILES_PER_COMMIT", limit)
    repo = hub.create_repo(
        REPO, files={"NOTES.txt": b"mine", "README.md": b"---\nlicense: mit\n---\n"}
    )
    publish(sets[0], repo=REPO)
    result = publish(sets[1], repo=REPO, format="webdataset")
    snapshots = [load_rows_at(commit) for commit in list(repo.commits)[1:]]
    stages = [stage for stage, _ in itertools.groupby(snapshots) if stage]
    assert stages == [load_rows(sets[0]), load_rows(sets[1])]
    assert None not in snapshots[snapshots.index(stages[0]) :]
    assert set(repo.get_files()) == {".gitattributes", "NOTES.txt", *result["files"]}


def test_failed_upload_keeps_old_set_and_next_upload_cleans_up(hub, sets, monkeypatch):
    monkeypatch.setattr("synthfundus.publishing.hub.MAX_FILES_PER_COMMIT", 2)
    first = publish(sets[1], repo=REPO)
    commits = itertools.count()

    def fail_from_third_commit(_):
        if next(commits) >= 2:
            raise HttpError(500)

    hub.before_commit = fail_from_third_commit
    with pytest.raises(UserError, match="HTTP 500"):
        publish(sets[0], repo=REPO)
    assert load_rows(REPO, streaming=True) == load_rows(sets[1])
    assert len(list_shards(hub.repos[REPO].get_files())) == 4
    hub.before_commit = lambda _: None
    publish(sets[1], repo=REPO)
    assert set(hub.repos[REPO].get_files()) == {".gitattributes", *first["files"]}


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503, DROP_CONNECTION])
def test_error_at_any_request_leaves_one_complete_set(hub, sets, status, monkeypatch):
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    monkeypatch.setattr("synthfundus.publishing.set_export._verify_export", lambda *_: None)
    publish(sets[1], repo=REPO)
    repo, count = hub.repos[REPO], len(hub.requests)
    old = repo.get_files()
    publish(sets[0], repo=REPO)
    new, count = repo.get_files(), len(hub.requests) - count
    for offset in np.random.default_rng(status).permutation(count)[:3]:
        repo.commit(old)
        hub.injected_errors = {len(hub.requests) + offset: HttpError(status)}
        try:
            publish(sets[0], repo=REPO)
            assert repo.get_files() == new
        except UserError as error:
            assert status in (401, 403) and "token" in str(error) and repo.get_files() == old
    assert (max(delays, default=0) >= RATE_LIMIT_RESET_SECONDS) == (status == 429)


def test_rate_limit_is_waited_out(hub, sets, monkeypatch):
    def advance_clock(seconds):
        hub.rate_limited = hub.rate_limited and seconds <= RATE_LIMIT_RESET_SECONDS

    monkeypatch.setattr("time.sleep", advance_clock)
    hub.rate_limited = True
    assert publish(sets[1], repo=REPO)["commit"] == hub.repos[REPO].head


def test_long_rate_limit_is_reported_with_its_duration(hub, sets, monkeypatch):
    monkeypatch.setattr("stand_in_hub.RATE_LIMIT_RESET_SECONDS", 3000)
    hub.rate_limited = True
    with pytest.raises(UserError, match=r"HTTP 429.*again in 3000 s"):
        publish(sets[1])


def test_full_quota_is_not_reported_as_a_token_error(hub, sets):
    hub.storage_full = True
    with pytest.raises(UserError, match=r"quota is full.*storage limit reached") as raised:
        publish(sets[1], repo=REPO)
    assert "token" not in str(raised.value)


def test_bad_request_keeps_the_hubs_explanation(hub, sets):
    def reject_commit(_):
        raise HttpError(400, message="Too many files in one directory")

    hub.before_commit = reject_commit
    with pytest.raises(UserError, match="HTTP 400: Too many files in one directory"):
        publish(sets[1], repo=REPO)


def test_card_rejected_by_the_hub_is_explained_without_retries(hub, sets):
    with pytest.raises(UserError, match='"license" must be one of'):
        publish(sets[1], repo=REPO, license="zlib")  # Valid, but not on the stand-in Hub.
    assert hub.requests.count(("POST", "/api/validate-yaml")) == 1


def test_gated_model_is_not_reported_as_missing(hub):
    repo = hub.create_repo("other/gated", private=False, files={"manifest.json": b"{}"})
    repo.is_dataset, repo.gated = False, True
    with pytest.raises(UserError, match="other/gated is gated; request access"):
        generate(model="other/gated")


def test_commit_that_times_out_but_is_applied_succeeds(hub, sets):
    def raise_timeout(_):
        raise HttpError(504)

    hub.after_commit = raise_timeout
    assert publish(sets[1], repo=REPO)["commit"] == hub.repos[REPO].head
    assert load_rows(REPO) == load_rows(sets[1])


def test_concurrent_commit_is_not_overwritten(hub, sets):
    hub.before_commit = lambda repo: repo.commit({**repo.get_files(), "theirs.txt": b""})
    with pytest.raises(UserError, match="Someone else changed"):
        publish(sets[1], repo=REPO)
    assert set(hub.repos[REPO].get_files()) == {".gitattributes", "theirs.txt"}


def test_public_repository_requires_public_flag(hub, sets):
    repo = hub.create_repo(REPO, private=False)
    with pytest.raises(UserError, match="is public; pass --public"):
        publish(sets[1], repo=REPO)
    assert {method for method, _ in hub.requests} == {"GET"}
    publish(sets[1], repo=REPO, public=True, license="mit")
    assert len(list_shards(repo.get_files())) == 2


def test_public_release_requires_license_and_logs_terms(hub, sets, capsys):
    with pytest.raises(UserError, match=r"needs a licence.*Source 1: not stated"):
        publish(sets[1], public=True)
    assert not hub.requests
    publish(sets[1], public=True, license="mit")
    assert "Source 1: not stated" in capsys.readouterr().err


@pytest.mark.parametrize("public", [False, True])
def test_unknown_license_is_refused_before_any_request(hub, sets, public):
    with pytest.raises(UserError, match="--license 'nonsense' is not a known Hub licence id"):
        publish(sets[1], license="nonsense", public=public, override=["license", "verdict"])
    assert not hub.requests


def read_card_text(hub):
    return DatasetCard(hub.repos[REPO].get_files()["README.md"].decode()).text.lstrip()


def test_license_that_the_sources_forbid_needs_an_override(hub):
    directory = generate(model="starter", n=1, no_filter=True)["path"]
    options = {"repo": REPO, "public": True, "license": "mit"}
    for source in ({"set": directory}, {"set": directory, "override": "verdict"}):
        with pytest.raises(UserError, match=r"DeepDRiD: CC BY-SA 4\.0.*such as cc-by-sa-4\.0"):
            publish(**source, **options)
    assert not hub.requests
    publish(directory, override="license", **options)
    assert read_card_text(hub).startswith("> **The licence may conflict")
    publish(directory, **options | {"license": "cc-by-sa-4.0"})
    assert read_card_text(hub).startswith("# Synthetic")


def record_verdict(directory, verdict):
    summary = {"verdict": verdict, "warnings": ["The images are <blurred>."], "figures": {}}
    record_evaluation(
        directory, verdict, summary | {"extractor": "untrained", "real_count": 1, "sources": []}
    )


def test_do_not_use_verdict_needs_an_override_and_opens_the_card(hub, sets, tmp_path):
    directory = shutil.copytree(sets[1], tmp_path / "set")
    record_verdict(directory, FAULT_VERDICT)
    record_verdict(directory, "These checks found no fault.")
    (directory / "results.json").unlink()
    options = {"repo": REPO, "public": True, "license": "mit"}
    with pytest.raises(UserError, match=r"Do not use.*--override verdict"):
        publish(directory, override="license", **options)
    assert not hub.requests
    publish(directory, override="verdict", **options)
    assert read_card_text(hub).startswith(f"> **{FAULT_VERDICT}**")
    assert r"> - The images are \<blurred\>." in read_card_text(hub)
    assert load_rows(REPO) == load_rows(sets[1])


def test_filtered_set_inherits_the_verdict_until_it_is_evaluated(model, sets, tmp_path):
    directory = shutil.copytree(sets[1], tmp_path / "set")
    record_verdict(directory, FAULT_VERDICT)
    limits = dict.fromkeys(("grade", "discriminator", "distance"), 1e9)
    filtered = Path(synthfundus.filter(directory, model=model, limits=limits)["path"])
    options = {"public": True, "license": "mit", "dry_run": True}
    assert "`evaluate` this set" in publish(filtered, **options)["objections"][0]
    record_verdict(filtered, "These checks found no fault.")
    assert publish(filtered, **options)["objections"] == []


def test_dry_run_lists_objections_and_exports_no_real_image(data, sets, workspace):
    assert "real photographs" in publish(data, dry_run=True)["objections"][0]
    assert not (workspace / "exports").exists()
    assert "needs a licence" in publish(sets[1], dry_run=True, public=True)["objections"][0]


def test_default_repo_belongs_to_user_and_can_become_public(hub, sets):
    name = publish(sets[1])["repo"]
    assert (name, hub.repos[name].private) == (f"researcher/{sets[1].name}", True)
    publish(sets[1], public=True, license="mit")
    assert not hub.repos[name].private


@pytest.mark.parametrize(
    "files",
    [
        {"README.md": b"# My own data"},
        {"README.md": b"---\nconfigs: []\n---\n"},
        {"manifest.json": b"[1]"},
    ],
)
def test_foreign_dataset_is_not_overwritten(hub, sets, files):
    repo = hub.create_repo(REPO, files=files)
    with pytest.raises(UserError, match="did not write"):
        publish(sets[1], repo=REPO)
    assert len(repo.commits) == 1


def test_public_release_does_not_expose_user_files(hub, sets):
    repo = hub.create_repo(REPO, files={"patients.csv": b""})
    with pytest.raises(UserError, match=r"would also expose patients\.csv"):
        publish(sets[1], repo=REPO, public=True, license="mit")
    assert (repo.private, len(repo.commits)) == (True, 1)


def test_missing_invalid_or_unauthorized_token_raises(hub, sets, monkeypatch):
    with pytest.raises(UserError, match="may not write"):
        publish(sets[1], repo="other/eyes")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(UserError, match="does not accept your token"):
        publish(sets[1])
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="no Hugging Face token"):
        publish(sets[1])
    assert not hub.repos


@pytest.mark.parametrize("format", FORMATS)
def test_dry_run_needs_no_token_or_network(sets, format, monkeypatch):
    attempts = []
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    result = publish(sets[0], format=format, dry_run=True)
    assert load_rows(result["path"]) == load_rows(sets[0])
    assert publish(sets[0], format=format, dry_run=True) == result
    assert not attempts


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("corruption", ["other rows", "fewer rows", "truncated"])
def test_verification_detects_a_corrupt_shard(hub, sets, format, corruption, monkeypatch):
    original_format = FORMATS[format]

    def convert_incorrectly(source, target):
        swapped = {"other rows": "00000", "fewer rows": "00004"}.get(corruption, "00001")
        original_format.convert_shard(
            source.with_name(source.name.replace("00001", swapped)), target
        )
        if corruption == "truncated":
            target.write_bytes(target.read_bytes()[:15_000])

    monkeypatch.setitem(
        FORMATS, format, dataclasses.replace(original_format, convert_shard=convert_incorrectly)
    )
    with pytest.raises(UserError, match="does not read back"):
        publish(sets[0], repo=REPO, format=format)
    assert not hub.repos


@pytest.mark.parametrize("format", FORMATS)
def test_verification_does_not_iterate_a_memory_mapped_dataset(sets, format, monkeypatch):
    """Every page that it reads would stay resident, so memory would grow with the set."""
    monkeypatch.setattr(datasets.Dataset, "__iter__", lambda _: pytest.fail("iterated a Dataset"))
    assert publish(sets[1], format=format, dry_run=True)["count"] == 6


def test_real_data_exports_and_corrupt_sets_are_refused(hub, data, sets, tmp_path):
    with pytest.raises(UserError, match="real photographs"):
        publish(data, repo=REPO)
    with pytest.raises(UserError, match="already an export"):
        publish(publish(sets[1], dry_run=True)["path"], repo=REPO)
    corrupt = shutil.copytree(sets[1], tmp_path / "corrupt")
    (corrupt / "data/train-00001.parquet").write_bytes(b"cut")
    with pytest.raises(UserError, match="missing or corrupt"):
        publish(corrupt, repo=REPO)
    assert not hub.repos


def test_card_shows_lineage_and_upload_has_no_private_data(hub, sets, photos):
    publish(sets[0], repo=REPO, license="cc-by-4.0")
    files = hub.repos[REPO].get_files()
    card = DatasetCard(files["README.md"].decode())
    assert card.data.license == "cc-by-4.0"
    for expected_text in (
        f'load_dataset("{REPO}"',
        "| 4 proliferative | 3 |",
        "| Source 1 | not stated |",
    ):
        assert expected_text in card.text
    assert "quality filters were off" in card.text
    assert "denoiser.safetensors" in json.loads(files["manifest.json"])["model"]["files"]
    for secret in (photos.name, str(photos.parents[1]), "_left.jpg", TOKEN):
        assert not [name for name, content in files.items() if secret.encode() in content]


def test_card_escapes_user_text():
    markup = "<b>a|b</b>\n[x](y) {{ 1 + 1 }}"
    assert (
        render_card("{{ w | escape_markdown }}", w=markup)
        == r"\<b\>a\|b\</b\> \[x\](y) {{ 1 + 1 }}"
    )
