import json
from pathlib import Path

import pytest
from synthfundus_cli.app import app
from typer.testing import CliRunner

from synthfundus import UserError, benchmark
from synthfundus.benchmarks.speed import hardware


@pytest.mark.cuda
def test_every_component_is_measured_without_data(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_TIMING_FRACTION", 0)
    options = ["--recipe", "smoke", "--peak-tflops", "2", "--out", str(tmp_path / "report")]
    process = CliRunner().invoke(app, ["benchmark", "hardware", *options], catch_exceptions=False)
    assert "MFU is relative to 2 TFLOP/s" in process.output
    table = json.loads((tmp_path / "report/table.json").read_text())
    assert not table["skipped"]
    assert {"segmenter", "autoencoder", "denoiser", "student", "generation"} < {
        *table["components"]
    }
    for speed in table["components"].values():
        gflops = speed["gflop_per_example"] * speed["batch_size"] / speed["seconds_per_step"]
        assert speed["mfu"] == pytest.approx(gflops / 2000) and gflops > 0
        assert speed["memory_bytes"] > 1e8
    # The student evaluates the denoiser's network several times for each example.
    student, denoiser = (table["components"][name] for name in ("student", "denoiser"))
    assert student["gflop_per_example"] > 1.5 * denoiser["gflop_per_example"]
    assert not any(path.is_dir() for path in (tmp_path / "report").iterdir())


def test_time_limit_skips_components_and_still_writes_the_table():
    result = benchmark("hardware", recipe="smoke", minutes=1e-4)
    assert result["skipped"][-1] == "generation" and not result["components"]
    assert result["peak_is_measured"] and result["peak_tflops"] > 0
    assert Path(result["path"], "table.json").exists()


@pytest.mark.parametrize("options", [{"minutes": 0}, {"peak_tflops": float("nan")}])
def test_invalid_option_is_named(options):
    with pytest.raises(UserError, match=r"--(minutes|peak-tflops) must be positive"):
        benchmark("hardware", **options)
