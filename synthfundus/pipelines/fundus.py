"""`FundusPipeline`: a trained model in memory, with the conventions of diffusers."""

import secrets
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from PIL import Image

from ..filters.statistics import FilterStatistics
from ..generation import planning
from ..generation.mask_rendering import plan_mask_severities
from ..generation.rejection_sampling import RejectionSampler
from ..model.checkpoint import Checkpoint, read_model
from ..model.generator import Eye
from ..model.lookup import resolve_model
from ..runtime import distributed
from ..runtime.arguments import check_arguments
from ..runtime.device import select_device, translate_out_of_memory
from ..runtime.device_choice import use_device
from ..runtime.errors import UserError
from ..runtime.grades import LabelScale
from ..runtime.paths import PathLike
from ..storage.workspace import Workspace
from ..transforms.batch import undo_fov_crop
from .images import (
    ImageInput,
    ImageOutput,
    OutputType,
    convert_class_ids,
    convert_images,
    crop_photographs,
    validate_output_type,
)
from .loaded_model import Grade, LoadedModel, SamplerOptions
from .output import FundusPipelineOutput

if TYPE_CHECKING:
    from ..publishing.release import PublishResult


class FundusPipeline:
    """Generates, grades, segments and edits fundus images in memory. It needs no workspace.

    Example:
        >>> pipeline = FundusPipeline.from_pretrained("starter")
        >>> images = pipeline(grade=3, num_images=8, seed=0).images

    Attributes:
        model_directory: The model's files.
        model: Its checkpoint, manifest and networks on the current device.
    """

    def __init__(self, model_directory: Path, device: str | torch.device = "auto") -> None:
        self.model_directory = model_directory
        self.to(device)

    @classmethod
    @check_arguments
    def from_pretrained(cls, model: PathLike, *, device: str | torch.device = "auto") -> Self:
        """Open a model. Its networks load on first use.

        Args:
            model: "starter", a directory, a Hub id, or the result of `train`.
            device: "auto" (CUDA if available), "cpu", "cuda" or "cuda:N".

        Raises:
            UserError: If the model is missing or corrupt, or the device is not available.
        """
        return cls(resolve_model(Workspace(None), model), device)

    @check_arguments
    def to(self, device: str | torch.device) -> Self:
        """Move the pipeline to `device` in place, and return it."""
        # Under torchrun, each rank of the user's program has a pipeline of its own.
        with distributed.run_independently(), use_device(device):
            recipe, manifest = read_model(self.model_directory)
            device_context = select_device(recipe.precision)
        checkpoint = Checkpoint(self.model_directory, recipe, device_context)
        self.model = LoadedModel(checkpoint, manifest)
        return self

    @property
    def device(self) -> torch.device:
        """The device on which the networks run."""
        return self.model.checkpoint.device_context.device

    @property
    def classes(self) -> LabelScale | None:
        """The class names in grade order, or None if the model has no grades."""
        recipe = self.model.checkpoint.recipe
        return recipe.classes if recipe.is_graded else None

    @check_arguments
    @translate_out_of_memory("free some, or use a smaller size")
    def __call__(
        self,
        grade: Grade | Sequence[Grade] | None = None,
        num_images: int = 1,
        *,
        seed: int | None = None,
        output_type: OutputType = "pil",
        pairs: bool = False,
        masks: str | Sequence[str] | None = None,
        eye: Eye | None = None,
        size: int | None = None,
        no_filter: bool = False,
        slow: bool = False,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        batch_size: int | None = None,
    ) -> FundusPipelineOutput:
        """Generate filtered images: those that `generate` writes for the same seed and options.

        Args:
            grade: A grade, a fraction or a class name, or a list of them. By default the images
                cycle through all grades.
            num_images: The number of images, or for a list the number for each of its entries.
            seed: Determines the images. By default a random one, which the output records.
            output_type: "pil", "np" or "pt".
            pairs: Also return each image's vessel mask.
            masks: The masks to return: "vessels" (as `pairs`), "lesions" or "vessels,lesions".
            eye: "left" or "right". By default either.
            size: The resolution in pixels. By default the model's.
            no_filter: Skip the quality filters. The copy check still runs.
            slow: Sample from the guided teacher instead of the distilled student.
            num_inference_steps: The teacher's solver steps. Implies `slow`.
            guidance_scale: The classifier-free guidance scale, where 1 is none. Implies `slow`.
            batch_size: Candidates per batch. By default the model's.

        Raises:
            UserError: If an argument is invalid, or the filters reject nearly every candidate.
        """
        validate_output_type(output_type)
        severities = self.model.plan_severities(grade, num_images)
        seed = secrets.randbits(53) if seed is None else seed
        options = SamplerOptions(pairs, size, no_filter, slow, num_inference_steps, guidance_scale)
        sampler = self.model.build_sampler(options.with_masks(masks), seed, eye, batch_size)
        return self._sample(sampler, severities, output_type)

    @check_arguments
    @translate_out_of_memory("free some, or use a smaller size")
    def render_masks(
        self,
        from_masks: Sequence[ImageInput],
        *,
        grade: Grade | None = None,
        masks: str | Sequence[str] | None = None,
        seed: int | None = None,
        output_type: OutputType = "pil",
        size: int | None = None,
        batch_size: int | None = None,
    ) -> FundusPipelineOutput:
        """Generate one unfiltered image for each mask, as `generate --from-masks` does.

        A real eye's mask can identify a person. Keep the results as private as the masks.

        Args:
            from_masks: Vessel masks or, with `masks="lesions"`, lesion masks: PIL images or paths.
            grade: The grade of every image. By default balanced, or the likeliest for the lesions.
            masks: The masks to return: "vessels" (the default), "lesions" or "vessels,lesions".
            seed: Determines the images. By default a random one, which the output records.
            output_type: "pil", "np" or "pt".
            size: The resolution in pixels. By default the model's.
            batch_size: Images per batch. By default the model's.

        Raises:
            UserError: If an argument or mask is invalid, or the model cannot render masks.
        """
        validate_output_type(output_type)
        checkpoint = self.model.checkpoint
        severity = None if grade is None else checkpoint.recipe.classes.parse_stage(grade, "grade")
        seed = secrets.randbits(53) if seed is None else seed
        options = SamplerOptions(size=size).with_masks(masks)
        renderer = self.model.build_renderer(from_masks, options, seed, batch_size)
        severities = plan_mask_severities(renderer.given, len(from_masks), severity, checkpoint)
        return self._sample(renderer, severities, output_type)

    def _sample(
        self, sampler: RejectionSampler, severities: np.ndarray, output_type: OutputType
    ) -> FundusPipelineOutput:
        accepted = sampler.sample(range(len(severities)), severities, FilterStatistics())
        rows = sorted(accepted, key=lambda image: image.row)
        vessels = [row.vessel_mask for row in rows if row.vessel_mask is not None]
        lesions = [row.lesion_mask for row in rows if row.lesion_mask is not None]
        columns = sampler.filter_pipeline.columns
        return FundusPipelineOutput(
            images=convert_images([row.pixels for row in rows], output_type),
            masks=convert_images(vessels, output_type) if vessels else None,
            lesion_masks=convert_class_ids(lesions, output_type) if lesions else None,
            grades=[self.model.get_label(severity) for severity in severities.tolist()],
            severities=severities.tolist(),
            scores={column: [row.columns[column] for row in rows] for column in columns},
            seed=sampler.seed,
        )

    @check_arguments
    def predict_grades(self, images: Sequence[ImageInput]) -> list[float]:
        """Return the expected grade of each photograph, by the model's own small grader.

        The grader exists to filter generated images, and is not a diagnostic tool.

        Args:
            images: A PIL image or a path, or a list of them.

        Raises:
            UserError: If the model has no grades, or an image is no fundus photograph.
        """
        grader = self.model.grader
        crops = crop_photographs(images, self.model.checkpoint.recipe.size)
        return [float(grader(crop.to_batch(self.device)).grades) for crop in crops]

    @check_arguments
    def segment_vessels(self, images: Sequence[ImageInput]) -> list[Image.Image]:
        """Return a model-labelled vessel mask (0 and 255) of the size of each photograph.

        Args:
            images: A PIL image or a path, or a list of them.

        Raises:
            UserError: If the model has no segmenter, or an image is no fundus photograph.
        """
        predict_vessels, masks = self.model.vessel_predictor, []
        resolution = self.model.checkpoint.recipe.get_pairs().size
        for crop in crop_photographs(images, resolution, native=True):
            cropped = predict_vessels(crop.to_batch(self.device)).cpu()
            is_vessel = undo_fov_crop(cropped, astuple(crop.fov)[:4], crop.shape) > 0.5
            masks.append(Image.fromarray(255 * is_vessel.astype(np.uint8)))
        return masks

    @check_arguments
    def crop_images(
        self,
        images: Sequence[ImageInput],
        *,
        size: int | None = None,
        output_type: OutputType = "pil",
    ) -> ImageOutput:
        """Centre each photograph on its field of view and blank the rest, as `prepare` does.

        Args:
            images: A PIL image or a path, or a list of them.
            size: The resolution in pixels. By default the model's.
            output_type: "pil", "np" or "pt".

        Raises:
            UserError: If an argument is invalid, or an image is no fundus photograph.
        """
        validate_output_type(output_type)
        planning.validate_resolution(size, "size")
        crops = crop_photographs(images, size or self.model.checkpoint.recipe.size)
        return convert_images([crop.pixels for crop in crops], output_type)

    @check_arguments
    @translate_out_of_memory("use a smaller model")
    def generate_counterfactuals(
        self,
        image: ImageInput,
        *,
        source_grade: Grade | None = None,
        seed: int = 0,
        output_type: OutputType = "pil",
    ) -> FundusPipelineOutput:
        """Edit one photograph to every grade, as `counterfactual` does.

        The results still show that person's eye. Keep them as private as the photograph.

        Args:
            image: A PIL image or a path.
            source_grade: The photograph's grade. By default the grader's prediction.
            seed: The noise seed.
            output_type: "pil", "np" or "pt".

        Raises:
            UserError: If the model has no grades, or `image` is no fundus photograph.
        """
        from ..evaluation import counterfactual  # Deferred, to shorten the time to a first image.

        validate_output_type(output_type)
        recipe = self.model.checkpoint.recipe
        severity = None
        if source_grade is not None:
            severity = recipe.classes.parse_stage(source_grade, "source_grade")
        recipe.check_severities([severity or 0])
        [crop] = crop_photographs([image], recipe.size)
        result = counterfactual.generate_counterfactuals(
            self.model.checkpoint, crop.pixels, crop.fov.aperture, severity, seed
        )
        return FundusPipelineOutput(
            images=convert_images(list(result.edits.numpy()), output_type),
            masks=None,
            grades=list(recipe.classes.grades),
            severities=list(map(float, recipe.classes.grades)),
            scores={"predicted_grade": result.scores},
            seed=seed,
        )

    @check_arguments
    def save_pretrained(self, save_directory: PathLike, *, copy_sample: int = 1000) -> None:
        """Write the shareable form of the model, which `push_to_hub` would upload.

        It has fp16 weights and no copy index, so images from it are not checked for copies. To
        keep the index, copy `model_directory` instead.

        Args:
            save_directory: A new or empty directory.
            copy_sample: The number of images on which to measure a private model's copy rate.

        Raises:
            UserError: If a release check objects, or the directory holds other files.
        """
        directory = Path(save_directory).expanduser().resolve()
        result = self._publish(copy_sample, dry_run=True, output_directory=directory)
        if result["objections"]:
            raise UserError(result["objections"][0])

    @check_arguments
    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        license: str | None = None,
        override: Sequence[str] = (),
        copy_sample: int = 1000,
    ) -> str:
        """Upload the model as `publish --model` does, and return the repository's URL.

        Args:
            repo_id: OWNER/NAME, or NAME under the token's user.
            private: False makes the repository public, which requires a licence.
            license: A Hub licence id. By default the one that the model inherits.
            override: "license" permits a licence that the sources' terms do not allow.
            copy_sample: The number of images on which to measure a private model's copy rate.

        Raises:
            UserError: If a release check objects, or the upload fails.
        """
        result = self._publish(
            copy_sample, repo=repo_id, public=not private, license=license, override=override
        )
        return str(result["url"])

    def _publish(self, copy_sample: int, **options: Any) -> "PublishResult":
        from ..publishing import release  # Deferred, to shorten the time to a first image.

        with distributed.run_independently(), use_device(self.device):
            release_options = release.ReleaseOptions(**options)
            return release.publish_model(self.model_directory, release_options, copy_sample)

    def __reduce__(self) -> tuple[type[Self], tuple[Path, torch.device]]:
        # A DataLoader worker loads the networks itself, instead of unpickling them.
        return type(self), (self.model_directory, self.device)

    def __repr__(self) -> str:
        return f"FundusPipeline({str(self.model_directory)!r}, device={str(self.device)!r})"
