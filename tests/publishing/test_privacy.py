"""A marker is injected into every identifying field of the input, and must reach no upload."""

import io
import tarfile

import pyarrow.parquet as pq
from dicom_files import save_dicom
from PIL import ExifTags, Image, PngImagePlugin
from procedural_fundus import render_photograph
from stand_in_hub import TOKEN, USER

import synthfundus

MARKER = "zqxmark"


def write_marked_clinic(root):
    exif, chunks, rows = Image.Exif(), PngImagePlugin.PngInfo(), ["image,grade,patient,notes"]
    exif[ExifTags.Base.Artist] = MARKER
    chunks.add_text("Author", MARKER)
    savers = {
        "jpg": lambda image, path: image.save(path, exif=exif, comment=MARKER, quality=95),
        "png": lambda image, path: image.save(path, pnginfo=chunks),
        "dcm": lambda image, path: save_dicom(image, path, PatientName=MARKER, PatientID=MARKER),
    }
    root.mkdir(parents=True)
    for index in range(90):
        suffix = [*savers][index % 3]
        savers[suffix](render_photograph(index, index % 5), root / f"{MARKER}{index}.{suffix}")
        rows.append(f"{MARKER}{index},{index % 5},{MARKER}-{index},{MARKER}")
    (root / f"{MARKER}.csv").write_text("\n".join(rows))
    return root


def iter_decoded_content(name, content):
    """Yield the raw bytes, and the decompressed content of containers."""
    yield content
    if name.endswith(".parquet"):
        yield str(pq.read_table(io.BytesIO(content)).to_pylist()).encode()
    if name.endswith(".png"):
        yield str(Image.open(io.BytesIO(content)).text).encode()
    if name.endswith(".tar"):
        with tarfile.open(fileobj=io.BytesIO(content)) as members:
            for member in members:
                yield from iter_decoded_content(member.name, members.extractfile(member).read())


def test_no_marker_reaches_a_published_set_or_model(hub, tmp_path, monkeypatch):
    home = tmp_path / f"{MARKER}-home"
    for name in ("USER", "LOGNAME"):
        monkeypatch.setenv(name, MARKER)
    monkeypatch.setenv("SYNTHFUNDUS_WORKSPACE", str(home / f"{MARKER}-work"))
    clinic, recipe = write_marked_clinic(home / f"{MARKER}-clinic"), home / f"{MARKER}.yaml"
    recipe.write_text("extends: smoke")
    components = ("autoencoder", "grader", "denoiser", "student", "discriminator")
    overrides = {f"{component}.schedule.steps": 4 for component in components}
    model = synthfundus.train(
        clinic, recipe=recipe, settings=overrides, out=home / f"{MARKER}-model"
    )
    generated = synthfundus.generate(n=20, no_filter=True, out=home / f"{MARKER}-set")["path"]
    synthfundus.evaluate(generated, real=clinic, extractor="untrained")
    synthfundus.benchmark("grading", clinic, synthetic=generated, ratios=[1], steps=2)
    for format in ("parquet", "webdataset"):
        synthfundus.publish(generated, repo=f"{USER}/{format}", format=format)
    synthfundus.publish(model=model["path"], repo=f"{USER}/model", copy_sample=2)

    uploads = [
        (name, content)
        for repo in hub.repos.values()
        for files in repo.commits.values()
        for name, content in files.items()
    ]
    assert {"results.json", "recipe.yaml", "preview.png"} <= {name for name, _ in uploads}
    for name, content in uploads:
        for decoded in (name.encode(), *iter_decoded_content(name, content)):
            leaks = [
                secret for secret in (MARKER, TOKEN, str(tmp_path)) if secret.encode() in decoded
            ]
            assert not leaks, name
