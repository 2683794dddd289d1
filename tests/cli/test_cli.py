import json
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import entry_points
from pathlib import Path

import datasets
import pytest
from procedural_fundus import write_graded_directory
from typer.testing import CliRunner

(ENTRY_POINT,) = entry_points(group="console_scripts", name="synthfundus")
ROOT = Path(__file__).parents[2]


def run_cli(*arguments):
    return CliRunner().invoke(ENTRY_POINT.load(), list(map(str, arguments)), catch_exceptions=False)


def test_train_generate_and_publish(photos, hub):
    trained = run_cli("train", photos, "--recipe", "smoke", "--set", "denoiser.schedule.steps=5")
    assert "training images" in trained.stdout
    generated = run_cli("generate", "--stage", 3, "--n", 12, "--no-filter")
    assert "of disk" in run_cli("generate", "--n", 12, "--no-filter", "--dry-run").stdout
    assert "Using the latest model" in generated.stderr
    assert "nothing was uploaded" in run_cli("publish", "--dry-run").stdout
    published = json.loads(run_cli("publish", "--repo", "researcher/main-job", "--json").stdout)
    assert published["private"]
    assert list(datasets.load_dataset("researcher/main-job")["train"]["label"]) == [3] * 12


def test_analysis_commands_print_their_metrics_and_directory(model, data, photos):
    set_directory = run_cli(
        "generate", "--model", model, "--n", 20, "--no-filter"
    ).stdout.splitlines()[-1]
    no_limits = [f"--limit={name}=1e9" for name in ("grade", "discriminator", "distance")]
    commands = {
        "failed repeat": ("filter", set_directory, "--model", model, *no_limits),
        "real-versus-real baseline": ("evaluate", "--real", data, "--extractor", "untrained"),
        "real person's eye": ("counterfactual", photos / "0/0_left.jpg", "--model", model),
        "Mean score": ("sweep", "--model", model, "--n", 2),
    }
    for expected, arguments in commands.items():
        output = run_cli(*arguments).stdout
        assert expected in output
        assert output.splitlines()[-1].startswith(
            json.loads(run_cli(*arguments, "--json").stdout)["path"]
        )


def test_prepare_prints_counts_or_json(tmp_path):
    root = write_graded_directory(tmp_path / "eyes", [4, 2, 2, 2, 2])
    (root / "0/bad.jpg").write_text("not an image")
    result = json.loads(run_cli("prepare", root, "--size", 64, "--json").stdout)
    assert (result["kept"], result["rejected"]) == (12, 1)
    lines = [line.split() for line in run_cli("prepare", root, "--size", 64).stdout.splitlines()]
    assert ["train", "4", "2", "2", "2", "2", "12"] in lines
    assert ["unreadable:", "1"] in lines


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("prepare absent", "no directory at"),
        ("prepare . --labels absent.csv", "no label table"),
        ("train absent", "no directory at"),
        ("train", "`synthfundus prepare`"),
        ("train . --recipe best", "choose from cpu, gpu, gpu-512, paper-ordinal"),
        ("train . --set sise=64", "did you mean 'size'"),
        ("train . --minutes 0", "got 0"),
        ("train . --only vae", "autoencoder, grader"),
        ("generate --model starter --stage 7", "from 0 to 4"),
        ("generate --n 0", "--n must be between 1 and"),
        ("generate --n 4000001", "between 1 and 4,000,000"),
        ("train --labels grades.csv", "needs the directory"),
        ("benchmark grading --clinic 300", "--from starter"),
        ("publish --copy-sample 10", "add --model"),
        ("publish --model starter --format webdataset", "applies only to sets"),
        ("generate --n 5 --top-up .", "drop --stage and --n"),
        ("generate --model .", "not a model"),
        (
            "generate --model starter --steps 0",
            "--steps must be greater than or equal to 1, got 0.",
        ),
        ("generate --model starter --guidance -1", "--guidance must be greater than or"),
        ("generate --model starter --batch-size 0", "--batch-size must be greater than 0, got 0."),
        ("generate --model starter --max-fid 5 --real nope", "--real nope does not exist"),
        ("sweep --model starter --guidance -1.5", "equal to 0, got -1.5."),
        ("generate --max-fid 0", "got 0"),
        ("filter", "`synthfundus generate`"),
        ("filter . --limit grade", "--limit grade gives no value"),
        ("evaluate absent", "check the path"),
        ("evaluate .", "contains no images"),
        ("counterfactual absent.png", "no image file at"),
        ("sweep --n 0", "between 1 and"),
        ("benchmark conditioning --n 5", "between 100 and"),
        ("benchmark speed --model m --recipe cpu", "cannot be combined"),
        ("benchmark training --minutes 0", "got 0"),
        ("publish", "`synthfundus generate`"),
        ("publish --format zip", "parquet or webdataset"),
        ("publish --repo a/b/c", "OWNER/NAME"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    arguments, expected, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = run_cli(*arguments.split())
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert expected in line
    assert "; " in line or " must be " in line or " cannot be " in line  # The remedy.
    assert not list(tmp_path.iterdir())


def test_an_unknown_column_or_reference_is_named_with_its_option(tmp_path):
    root = write_graded_directory(tmp_path / "eyes", [1] * 5)
    (root / "labels.csv").write_text("image,grade\n0_left,0\n")
    assert "--grade-column 'nope'" in run_cli("prepare", root, "--grade-column", "nope").stderr
    (root / "labels.csv").unlink()
    for command in ("evaluate", "filter"):
        assert "--real nope does not exist" in run_cli(command, root, "--real", "nope").stderr


def test_help_loads_no_heavy_library():
    code = "import sys, synthfundus_cli.app; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_wheel_contains_every_module_recipe_and_card(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "*-work", "venv")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packages = {
            "synthfundus": "synthfundus",
            "cli": "synthfundus_cli",
            "recipes": "synthfundus_recipes",
        }
        for directory, package in packages.items():
            for path in (ROOT / directory).rglob("*.*"):
                if path.suffix in (".py", ".yaml", ".md", ".html", ".json", ".safetensors"):
                    name = f"{package}/{path.relative_to(ROOT / directory).as_posix()}"
                    assert wheel.read(name) == path.read_bytes()
