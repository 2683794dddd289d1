"""Threshold checks that turn a report's metrics into warnings and a verdict."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from ..generation.results_file import FAULT_VERDICT
from ..runtime.grades import LabelScale
from .schema import ReportMetrics, ReportWarning, Verdict

MAX_SHORTCUT_QWK = 0.2
_MIN_EVALUATOR_QWK = 0.4
# The lowest ratio to the real images' QWK, coverage or vessel density that raises no warning.
_MIN_RATIO_TO_REAL = 0.5
_MAX_DUPLICATE_FRACTION = 0.02
_MAX_EXCESS_ERROR_RATE = 0.3
_MAX_MISALIGNED_FRACTION, _MAX_FRAGMENT_FRACTION = 0.05, 0.5
_MIN_IMAGES_PER_GRADE = 10

_VERDICTS = {
    "fault": FAULT_VERDICT,
    "caution": "Use this set with care.",
    "sound": "These checks found no fault.",
}


def determine_verdict(metrics: ReportMetrics) -> Verdict:
    """Run all applicable checks, and return their warnings with the faults first."""
    checks = [_check_copies, _check_duplicates, _check_sharpness, _check_masks]
    if metrics["graded"]:
        checks += [_check_labels, _check_shortcut, _check_haze]
    checks += [_check_coverage, _check_inputs]
    warnings = [warning for check in checks for warning in check(metrics)]
    warnings.sort(key=lambda warning: warning["level"] != "fault")
    level: Literal["fault", "caution", "sound"] = warnings[0]["level"] if warnings else "sound"
    return {"level": level, "verdict": _VERDICTS[level], "warnings": warnings}


def _make_warning(level: Literal["fault", "caution"], code: str, text: str) -> ReportWarning:
    return {"level": level, "code": code, "text": text}


def _check_copies(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    copies = metrics["copies"]
    if copies["same_eye"] or copies["beyond_chance"]:
        copy_count = copies["suspects"] if copies["beyond_chance"] else copies["same_eye"]
        yield _make_warning(
            "fault",
            "copies",
            f"{copy_count:,} of {metrics['set']['count']:,} images are near-copies of a real "
            "photograph, which can identify a patient. Remove them with the filter command before "
            "you share the set.",
        )


def _check_duplicates(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    compared, distinct = metrics["repeats"]["compared"], metrics["repeats"]["distinct"]
    if compared - distinct > _MAX_DUPLICATE_FRACTION * compared:
        text = f"The set has near-duplicates: {compared:,} images show {distinct:,} distinct eyes."
        yield _make_warning("fault", "repeats", text)


def _check_sharpness(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    median, (real_p5, real_p95) = metrics["sharpness"]["median"], metrics["sharpness"]["real_range"]
    if median < real_p5:
        yield _make_warning(
            "fault",
            "blurred",
            f"The images are blurred: their median sharpness of {median:.2f} is below the real "
            f"images' 5th percentile of {real_p5:.2f}.",
        )
    elif median > real_p95:
        yield _make_warning(
            "caution",
            "noisy",
            f"The images are noisy or oversharpened: their median sharpness of {median:.2f} is "
            f"above the real images' 95th percentile of {real_p95:.2f}.",
        )


def _check_masks(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    if "pairs" not in metrics:
        return
    pairs, count = metrics["pairs"], metrics["set"]["count"]
    if pairs["copied"]:
        text = f"{pairs['copied']:,} masks are copies of a real mask, which can identify a patient."
        yield _make_warning("fault", "mask_copies", text)
    if pairs["misaligned"] > _MAX_MISALIGNED_FRACTION * count:
        text = f"{pairs['misaligned']:,} of {count:,} masks are misaligned with their images."
        yield _make_warning("fault", "misaligned", text)
    if (fragments := pairs["fragments"]["median"]) > _MAX_FRAGMENT_FRACTION:
        text = f"{fragments:.0%} of the median mask's vessel pixels are in short fragments."
        yield _make_warning("caution", "fragmented", text)
    density, real_density = pairs["density"]["median"], pairs["density"]["real_median"]
    if real_density and not _MIN_RATIO_TO_REAL < density / real_density < 1 / _MIN_RATIO_TO_REAL:
        text = f"Median vessel density is {density:.1%}, against {real_density:.1%} in real masks."
        yield _make_warning("caution", "density", text)


def _check_labels(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    synthetic, real = metrics["grades"]["set"], metrics["grades"]["real"]
    if real["qwk"] is None or real["qwk"] < _MIN_EVALUATOR_QWK:
        yield _make_warning(
            "caution",
            "weak_judge",
            "The labels are unchecked, because the grader does not reach a QWK of "
            f"{_MIN_EVALUATOR_QWK} on held-out real images.",
        )
    elif synthetic["qwk"] is not None and synthetic["qwk"] < _MIN_RATIO_TO_REAL * real["qwk"]:
        yield _make_warning(
            "fault",
            "labels",
            f"The labels do not match the images: the grader's QWK is {synthetic['qwk']:.2f}, "
            f"against {real['qwk']:.2f} on real images.",
        )
    else:
        yield from _check_each_grade(
            np.array(synthetic["confusion"]),
            np.array(real["confusion"]),
            LabelScale(metrics["classes"]),
        )


def _check_each_grade(
    confusion: np.ndarray, real_confusion: np.ndarray, classes: LabelScale
) -> Iterator[ReportWarning]:
    """Check per-grade error rates: QWK can hide one bad grade, and is undefined for one grade."""
    grades, min_error = list(classes.grades), classes.min_large_error
    is_large_error = np.abs(np.subtract.outer(grades, grades)) >= min_error
    for grade in np.flatnonzero(confusion.sum(1) >= _MIN_IMAGES_PER_GRADE):
        # The baseline is pooled over all grades if this grade has too few real images.
        rows = [grade] if real_confusion[grade].sum() >= _MIN_IMAGES_PER_GRADE else grades
        real_rate = (real_confusion * is_large_error)[rows].sum() / real_confusion[rows].sum()
        error_rate = confusion[grade] @ is_large_error[grade] / confusion[grade].sum()
        if error_rate > real_rate + _MAX_EXCESS_ERROR_RATE:
            yield _make_warning(
                "fault" if confusion[grade].sum() > confusion.sum() / 2 else "caution",
                "labels",
                f"The grader's prediction is {min_error} or more grades off for {error_rate:.0%} "
                f"of the images labelled {grade}, against {real_rate:.0%} of real images.",
            )


def _check_shortcut(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    qwk, interval = metrics["shortcut"]["set"]["qwk"], metrics["shortcut"]["set"]["interval"]
    if qwk is not None and interval and qwk > MAX_SHORTCUT_QWK and interval[0] > 0:
        yield _make_warning(
            "caution",
            "shortcut",
            f"Aperture shape and mean colour alone predict the grade at QWK {qwk:.2f}, so a "
            "classifier may learn this shortcut instead of the disease.",
        )


def _check_haze(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    synthetic, real = metrics["haze"]["set"], metrics["haze"]["real"]
    if synthetic["interval"] is None or real["interval"] is None:
        return
    if synthetic["interval"][0] > max(real["interval"][1], MAX_SHORTCUT_QWK):
        yield _make_warning(
            "caution",
            "haze",
            "Sharpness, brightness and contrast alone predict the grade at QWK "
            f"{synthetic['qwk']:.2f}, against {real['qwk']:.2f} in real images, so a classifier "
            "may overfit to them.",
        )


def _check_coverage(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    estimate = metrics["realism"]["all"]["coverage"]
    coverage, baseline = estimate["value"], estimate["floor"]
    if coverage is None or baseline is None:
        text = f"The sample is too small to compare with real images: that {estimate['reason']}."
        yield _make_warning("caution", "too_few", text)
    elif coverage < _MIN_RATIO_TO_REAL * baseline:
        yield _make_warning(
            "caution",
            "coverage",
            f"The set differs from the real images or is less diverse: its coverage is "
            f"{coverage:.0%}, against a real-versus-real baseline of {baseline:.0%}.",
        )


def _check_inputs(metrics: ReportMetrics) -> Iterator[ReportWarning]:
    if skipped := metrics["set"]["skipped"]:
        reasons = ", ".join(f"{n:,} {reason.replace('_', ' ')}" for reason, n in skipped.items())
        yield _make_warning("caution", "skipped", f"Files excluded from all metrics: {reasons}.")
    if metrics["real"]["trained_the_model"] is False:
        yield _make_warning(
            "caution",
            "other_data",
            "The real images are not the generator's training data, so this report cannot detect "
            "copies of that data.",
        )
