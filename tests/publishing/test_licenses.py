import pytest

from synthfundus.publishing.licenses import list_allowed_licenses

CANDIDATES = {"cc0-1.0", "mit", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "cc-by-nd-4.0"}


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("not stated", CANDIDATES),
        ("CC0", CANDIDATES),
        ("CC BY 4.0", CANDIDATES - {"cc0-1.0"}),
        ("CC BY-SA 4.0", {"cc-by-sa-4.0"}),
        ("cc-by-sa-3.0", {"cc-by-sa-3.0", "cc-by-sa-4.0"}),
        ("CC BY-NC-SA 4.0", set()),
        ("CC BY-ND 4.0", set()),
        ("research use", {"cc-by-nc-4.0"}),
        ("research and educational use", {"cc-by-nc-4.0"}),
        ("Kaggle competition rules", set()),
        ("research use inside the hospital", set()),
        ("CC BY 4.0; CC BY-SA 4.0", {"cc-by-sa-4.0"}),
        ("CC BY 4.0; no redistribution", set()),
    ],
)
def test_terms_limit_the_allowed_licenses(terms, expected):
    assert list_allowed_licenses(terms) & CANDIDATES == expected
