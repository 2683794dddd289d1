"""Hub licence ids, and their compatibility with the terms of a source.

The rules are conservative: terms that are stated but not recognised allow no licence.
"""

import re

# From https://huggingface.co/docs/hub/repositories-licenses, without vendors' model licences.
HUB_LICENSES = frozenset(
    """
    afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
    bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc
    cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0
    cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0
    cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0
    creativeml-openrail-m ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 gfdl gpl gpl-2.0 gpl-3.0 isc
    lgpl lgpl-2.1 lgpl-3.0 lgpl-lr lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openrail
    openrail++ osl-3.0 other pddl postgresql unknown unlicense wtfpl zlib
    """.split()  # noqa: SIM905
)
_WITHOUT_ATTRIBUTION = {"cc0-1.0", "pddl", "unlicense", "wtfpl", "cc", "unknown", "other"}
# Terms are normalised to the form of a licence id: "CC BY-SA 4.0" becomes "cc-by-sa-4.0".
_UNRESTRICTED_TERMS = re.compile(r"not-stated|public-domain|cc0(-1\.0)?|pddl|unlicense")
_ATTRIBUTION_TERMS = re.compile(
    r"cc-by(-\d\.\d)?|mit|apache-2\.0|bsd(-\d-clause)?|odc-by|cdla-permissive-\d\.0"
)
_NON_COMMERCIAL_TERMS = re.compile(
    r"cc-by-nc(-\d\.\d)?|(non-?commercial|research(-and-educational)?)(-use)?(-only)?"
)
_SHARE_ALIKE_TERMS = re.compile(r"(cc-by(?:-nc)?-sa)(?:-(\d\.\d))?")


def list_allowed_licenses(terms: str) -> frozenset[str]:
    """Return the Hub licences under which data derived from a source with `terms` may be public.

    `terms` may join several terms with semicolons, all of which apply.
    """
    return HUB_LICENSES.intersection(*map(_match_licenses, terms.split(";")))


def _match_licenses(terms: str) -> frozenset[str]:
    terms = "-".join(terms.lower().split())
    if _UNRESTRICTED_TERMS.fullmatch(terms):
        return HUB_LICENSES
    if _ATTRIBUTION_TERMS.fullmatch(terms):
        return HUB_LICENSES - _WITHOUT_ATTRIBUTION
    if _NON_COMMERCIAL_TERMS.fullmatch(terms):
        return frozenset(name for name in HUB_LICENSES if name.startswith("cc-by-nc"))
    if match := _SHARE_ALIKE_TERMS.fullmatch(terms):  # The same licence, or a later version.
        family, oldest = match[1], f"{match[1]}-{match[2] or '4.0'}"
        return frozenset(n for n in HUB_LICENSES if n.startswith(family) and n >= oldest)
    # Copyleft terms allow only themselves. No-derivatives terms and Kaggle's rules allow nothing.
    return frozenset() if "-nd" in terms else HUB_LICENSES & {terms}
