"""The result of a pipeline call."""

from dataclasses import dataclass

from .images import ImageOutput


@dataclass(frozen=True)
class FundusPipelineOutput:
    """Generated images. Every list has one entry for each image, in the same order.

    Attributes:
        images: PIL images or, by `output_type`, floats from 0 to 1: an array (count, height,
            width, 3) or a CPU tensor (count, 3, height, width).
        masks: With `pairs=True`, the binary vessel masks in the same form, with one channel.
        grades: Each label: the grade nearest to the severity, or -1 if the model has no grades.
        severities: Each requested, possibly fractional, grade.
        scores: The filters' scores and the soft label, by their columns in a generated set. For
            counterfactuals, the grader's `predicted_grade`.
        seed: The seed that reproduces the call.
        lesion_masks: With `masks="lesions"`, class ids (0 none, 1 red, 2 bright): PIL images, or
            an int64 array or tensor (count, height, width).
    """

    images: ImageOutput
    masks: ImageOutput | None
    grades: list[int]
    severities: list[float]
    scores: dict[str, list[float]]
    seed: int
    lesion_masks: ImageOutput | None = None
