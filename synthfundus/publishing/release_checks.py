"""Release checks. Each returns objections: reasons to refuse an upload, with a remedy."""

from pathlib import Path

from ..generation.results_file import FAULT_VERDICT
from ..model.lineage import (
    get_inherited_license,
    is_checked_for_copies,
    is_published,
    list_ancestry,
    list_unsearched_models,
)
from ..runtime.errors import UserError
from ..storage.manifests import ModelLineage, SetManifest
from ..storage.starter import is_starter
from .licenses import HUB_LICENSES, list_allowed_licenses

DEFAULT_COPY_SAMPLE = 1000

# (source name, terms) pairs.
SourceTerms = list[tuple[str, str]]


def check_set(directory: Path, manifest: SetManifest) -> list[str]:
    """Return the objections to any upload of the set in `directory`."""
    if manifest.settings.given_masks:
        return [
            f"{directory} was rendered from given masks, and a real eye's mask can identify a "
            "person; generate a set without --from-masks."
        ]
    objections = []
    if (gate := manifest.fid_gate) and not gate.passed:
        objections.append(
            f"{directory} failed its FID gate of {gate.max_fid:g}; generate a better set, or "
            "rerun its command with a higher --max-fid, or inf for no gate."
        )
    if manifest.copy_findings:
        is_located = all(finding.rows for finding in manifest.copy_findings)
        objections.append(
            f"`evaluate` found copies of real eyes in {directory}; "
            + ("" if is_located else "`evaluate` it with the same --real to locate them, then ")
            + "`filter` it to remove them."
        )
    if is_checked_for_copies(manifest):
        return objections
    if manifest.model is None:
        objections.append(
            f"{directory} came from another generator, and may contain copies of its training "
            "images; `filter` it with --real set to those photographs."
        )
    # A starter is trained only on open data, so a copy of its training images is harmless.
    elif not all(map(is_starter, list_unsearched_models(manifest))):
        objections.append(
            f"{directory} is unchecked for copies, because a published model has no index of its "
            "training images; `filter` it with --real set to that model's prepared training data, "
            "or to the unchanged directory of all of those photographs."
        )
    return objections


def check_license_id(license_id: str | None, public: bool, terms: SourceTerms) -> list[str]:
    """Return an objection if `license_id` is unknown to the Hub, or missing although `public`."""
    if license_id is None and public:
        return [
            "--public needs a licence; pass a --license that the sources' terms allow "
            f"({'; '.join(format_source_terms(terms))})."
        ]
    if license_id is not None and license_id not in HUB_LICENSES:
        return [
            f"--license {license_id!r} is not a known Hub licence id; pass one such as "
            "cc-by-sa-4.0, or `other`."
        ]
    return []


def check_license_terms(license_id: str, terms: SourceTerms) -> list[str]:
    """Return an objection if `terms` are not known to allow a public release under `license_id`."""
    if not (conflicts := find_license_conflicts(license_id, terms)):
        return []
    allowed = HUB_LICENSES.intersection(*(list_allowed_licenses(text) for _, text in terms))
    remedy = (
        f"pass a --license such as {max(allowed, key=_rank_license)}"
        if allowed
        else "omit --public"
    )
    return [
        f"--license {license_id} is not known to be allowed by the terms of "
        f"{'; '.join(conflicts)}. Either {remedy}, or pass --override license if you have the "
        "rights holders' permission."
    ]


def find_license_conflicts(license_id: str, terms: SourceTerms) -> list[str]:
    """Return "NAME: TERMS" for each source whose terms are not known to allow `license_id`."""
    return format_source_terms(
        [(name, text) for name, text in terms if license_id not in list_allowed_licenses(text)]
    )


def check_verdict(directory: Path, manifest: SetManifest) -> list[str]:
    """Return an objection to a public release of a set whose verdict is "Do not use"."""
    if (failure := manifest.failed_evaluation) is None:
        return []
    subject, remedy = str(directory), "generate a better set"
    if failure.inherited:
        subject, remedy = f"the set that {directory} was filtered from", "`evaluate` this set"
    return [
        f'The verdict on {subject} is "{FAULT_VERDICT}" Either {remedy}, or pass --override '
        "verdict to publish it with a card that opens with that verdict."
    ]


def check_public_model(model: ModelLineage) -> list[str]:
    """Return the objections to a public release of an exported model."""
    copy_rate, objections = model.copy_rate, []
    if copy_rate and copy_rate.same_eye:
        objections.append(
            f"{copy_rate.same_eye} of this model's images are copies of a training image, so it "
            "cannot be public; train it on more photographs or for fewer steps."
        )
    if copy_rate is None or copy_rate.count < DEFAULT_COPY_SAMPLE:
        objections.append(
            f"A public model's copy rate needs {DEFAULT_COPY_SAMPLE:,} images; omit --copy-sample."
        )
    if any(is_published(parent) and not is_starter(parent) for parent in model.parents):
        objections.append(
            "This model was fine-tuned from a published one, whose training images cannot be "
            "searched, so it cannot be public; omit --public."
        )
    return objections


def resolve_model_license(model: ModelLineage, requested: str | None) -> str | None:
    """Return `requested` or the inherited licence; raise `UserError` if that is share-alike."""
    inherited = get_inherited_license(model)
    if requested and inherited and "-sa-" in inherited and requested != inherited:
        raise UserError(
            f"--license {requested} cannot replace {inherited}, the share-alike licence of these "
            "weights; omit --license."
        )
    return requested or inherited


def list_source_terms(model: ModelLineage | None) -> SourceTerms:
    """Return the terms of each real source that `model` or an ancestor was trained on."""
    if model is None:
        return [("another generator", "not stated")]
    sources = (source for ancestor in list_ancestry(model) for source in ancestor.data.sources)
    return list(dict.fromkeys((source.name, source.terms) for source in sources))


def format_source_terms(terms: SourceTerms) -> list[str]:
    """Return "NAME: TERMS" for each source."""
    return [f"{name}: {text}" for name, text in terms]


def _rank_license(license_id: str) -> tuple[bool, int]:
    """Rank the plainest current Creative Commons licence highest."""
    return license_id.endswith("-4.0"), -len(license_id)
