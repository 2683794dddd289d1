"""Realism and grade agreement of one variant's unfiltered samples."""

from functools import partial
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor

from ...datasets.images import collate_images
from ...evaluation.evaluators import LinearProbe
from ...features.comparison import PatientSplits, compare_by_grade
from ...features.extractor import FeatureExtractor
from ...features.reference import ReferenceDataset
from ...filters.grader_inference import GraderInference
from ...metrics.agreement import compute_grade_agreement
from ...model.checkpoint import Checkpoint, read_model
from ...model.components import load_grader, load_structure_encoder
from ...model.generator import ImageGenerator, SampleRequest
from ...model.structure import encode_structure
from ...runtime.logging import log_info, track_progress
from ...runtime.seeding import derive_seed
from ...storage.checksums import compute_fingerprint
from ...storage.tensor_io import TensorDict, concatenate_batches, load_or_compute_tensors
from ...storage.workspace import Workspace
from .contrasts import VariantRow
from .variants import Variant

_MAX_STRUCTURE_COUNT = 1000
# The paper's guidance scales for sampling with a structure embedding.
_DUAL_GUIDANCE = {"editing.guidance": 7, "editing.structure_guidance": 1.5}


class VariantScorer:
    """Scores `image_count` samples per variant against `reference`.

    Only features are stored, in `cache_directory`: images guided by real eyes are never written.
    """

    def __init__(
        self,
        reference: ReferenceDataset,
        extractor: FeatureExtractor,
        image_count: int,
        workspace: Workspace,
        cache_directory: Path,
    ) -> None:
        self._reference, self._extractor = reference, extractor
        self._image_count, self._cache_directory = image_count, cache_directory
        self._real_features = reference.load_features(extractor, workspace)
        self._splits = PatientSplits.create(reference.grades, reference.groups)
        self._probe = LinearProbe(reference, self._real_features, extractor.name)

    def compute_real_probe_qwk(self) -> float | None:
        """Return the linear probe's QWK on held-out real images."""
        grades = self._reference.grades[self._probe.held_out_mask].numpy()
        return compute_grade_agreement(
            grades, self._probe.score_held_out().numpy(), grade_count=self._reference.grade_count
        )["qwk"]

    def score_variant(self, variant: Variant, model_path: Path, guided: bool) -> VariantRow:
        """Score one model, `guided` by the structure of held-out real eyes or not."""
        name, (recipe, manifest) = variant.name + "-guided" * guided, read_model(model_path)
        log_info(f"Scoring {name}")
        recipe = recipe.with_overrides(_DUAL_GUIDANCE)
        checkpoint = Checkpoint(model_path, recipe, self._extractor.device_context)
        key = compute_fingerprint([manifest.files, guided, self._image_count, self._extractor.name])
        samples = load_or_compute_tensors(
            self._cache_directory / f"{key[:16]}.safetensors",
            lambda: self._sample_features(checkpoint, guided),
        )
        grades, real_features = samples["grades"], self._real_features["features"]
        compare = partial(compute_grade_agreement, grades.numpy(), grade_count=len(recipe.classes))
        return {
            "name": name,
            "grade": variant.grade,
            "structure": variant.structure,
            "repeat": variant.repeat,
            "guided": guided,
            "margins": manifest.margins,
            "realism": compare_by_grade(samples["features"], grades, real_features, self._splits),
            "grader": compare(samples["grader"].numpy()),
            "probe": compare(samples["probe"].numpy()),
        }

    def _sample_features(self, checkpoint: Checkpoint, guided: bool) -> TensorDict:
        generator = ImageGenerator.from_checkpoint(checkpoint)
        grader = GraderInference(
            load_grader(checkpoint), checkpoint.normalization, checkpoint.device_context
        )
        structures = self._encode_held_out_structures(checkpoint) if guided else None
        grade_count, batches = len(checkpoint.recipe.classes), []
        with track_progress("Sampling") as update:
            for rows in torch.arange(self._image_count).split(checkpoint.recipe.batch_size):
                requests = [
                    SampleRequest(
                        row % grade_count, derive_seed("noise", row), derive_seed("shot", row)
                    )
                    for row in rows.tolist()
                ]
                # Each structure is used at every grade, so that it carries no grade information.
                eyes = rows // grade_count
                images = generator(
                    requests, None if structures is None else structures[eyes % len(structures)]
                )
                extracted = self._extractor(images)
                batches.append(
                    {
                        "grades": rows % grade_count,
                        "features": extracted["features"],
                        "grader": grader(images).grades,
                        "probe": self._probe([], extracted),
                    }
                )
                update(int(rows[-1]) + 1, self._image_count)
        return concatenate_batches(batches)

    def _encode_held_out_structures(self, checkpoint: Checkpoint) -> Tensor:
        is_held_out = self._reference.get_held_out_mask(checkpoint.recipe.validation_fraction)
        images = self._reference.iter_images(is_held_out.nonzero()[:_MAX_STRUCTURE_COUNT, 0])
        encoder, device = load_structure_encoder(checkpoint), checkpoint.device_context.device
        return torch.cat(
            [
                encode_structure(checkpoint, collate_images(chunk, device), encoder)
                for chunk in batched(images, checkpoint.recipe.batch_size)
            ]
        )
