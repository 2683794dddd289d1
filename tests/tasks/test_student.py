from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from synthfundus import generate
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import ImageGenerator, SampleRequest
from synthfundus.networks.student import Student
from synthfundus.networks.unet import UNet
from synthfundus.runtime.device import select_device
from synthfundus.storage.manifests import SetManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.tasks.components.student import (
    sample_teacher_trajectories,
    select_distillation_steps,
)


@pytest.fixture(scope="module")
def generator(model):
    return ImageGenerator.from_checkpoint(Checkpoint(model, read_model(model)[0], select_device()))


def build_requests(severity):
    return [SampleRequest(severity, seed, seed) for seed in range(16)]


def compute_distance(first, second):
    return float((first.pixels.float() - second.pixels).abs().mean())


@pytest.mark.cuda
@pytest.mark.parametrize("severity", [0, 2.5, 4])
def test_distillation_moves_the_student_towards_the_teacher(generator, severity):
    student, requests = generator.student, build_requests(severity)
    initial = Student(generator.denoiser, len(student.times) - 1, student.self_guidance)
    initial.times = student.times
    teacher, before = (replace(generator, student=x)(requests) for x in (None, initial))
    assert compute_distance(generator(requests), teacher) < 0.9 * compute_distance(before, teacher)


def test_fractional_severity_interpolates_between_grades(generator):
    low, middle, high = (generator(build_requests(severity)) for severity in (3, 3.5, 4))
    max_distance = max(compute_distance(middle, low), compute_distance(middle, high))
    assert 0 < max_distance < compute_distance(low, high)


@pytest.mark.parametrize(
    ("options", "evaluation_count"),
    [({}, 3), ({"slow": True}, 7), ({"steps": 1}, 1), ({"guidance": 1}, 4)],
)
def test_any_sampling_option_selects_the_teacher(model, options, evaluation_count, monkeypatch):
    calls, forward = [], UNet.forward
    monkeypatch.setattr(UNet, "forward", lambda *a, **kw: calls.append(1) or forward(*a, **kw))
    directory = Path(generate(model=model, n=2, no_filter=True, **options)["path"])
    assert len(calls) == evaluation_count
    sampler = read_manifest(directory, SetManifest).settings.sampling
    assert sampler.passes == (None if options else 3)
    card = (directory / "README.md").read_text()
    assert ("3 sampling steps distilled from 4" in card) == (not options)


def test_only_ordinal_teachers_sample_fractional_severities(generator):
    torch.manual_seed(0)
    assert (sample_teacher_trajectories(generator)["severity"] % 1).any()
    recipe = generator.recipe.with_overrides({"denoiser.grade": "one_hot"})
    one_hot = replace(generator, recipe=recipe)
    assert not (sample_teacher_trajectories(one_hot)["severity"] % 1).any()


@given(st.integers(1, 16), st.integers(0, 100))
def test_student_steps_partition_the_teacher_trajectory(student_steps, extra_steps):
    teacher_steps = student_steps + extra_steps
    indices = select_distillation_steps(teacher_steps, student_steps)
    assert (indices[0], indices[-1], len({*indices})) == (0, teacher_steps, student_steps + 1)


@pytest.mark.parametrize("change", [{"pairs.route": "cascade"}, {"denoiser.objective": "linear"}])
def test_model_that_cannot_be_distilled_has_no_student(change):
    recipe = load_recipe("cpu").with_overrides(change)
    assert recipe.student_step_count == 0
    assert recipe.total_minutes == recipe.minutes + recipe.pairs.minutes
