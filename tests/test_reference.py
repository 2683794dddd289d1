import runpy
from pathlib import Path


def test_the_generated_reference_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts/update_reference.py"))
    page = script["REFERENCE_PATH"].read_text(encoding="utf-8")
    # Compared by line, because pytest takes minutes to diff two long strings.
    assert page.splitlines() == script["render_page"](page).splitlines(), (
        "Run `python scripts/update_reference.py`."
    )
