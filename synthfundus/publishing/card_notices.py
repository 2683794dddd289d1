"""The notices that open a published card: a failed evaluation, and licence conflicts."""

from pathlib import Path

from ..generation.results_file import FAULT_VERDICT
from ..storage.atomic_io import write_text
from ..storage.cards import render_card
from ..storage.manifests import FailedEvaluation

_END_OF_HEADER = "\n---\n\n"
_TEMPLATE = """\
{% if failure %}
> **{{ verdict }}** That is the verdict of `synthfundus evaluate`\
{{ " on the set that this one was filtered from" if failure.inherited }}:
{% for warning in failure.warnings %}
> - {{ warning | escape_markdown }}
{% endfor %}

{% endif %}
{% if conflicts %}
> **The licence may conflict with the terms of its sources.** The publisher overrode that check for:
{% for conflict in conflicts %}
> - {{ conflict | escape_markdown }}
{% endfor %}

{% endif %}
"""


def prepend_notices(
    card_path: Path, failure: FailedEvaluation | None, license_conflicts: list[str]
) -> None:
    """Insert any notices between the YAML header and the body of a newly written card."""
    notices = render_card(
        _TEMPLATE, verdict=FAULT_VERDICT, failure=failure, conflicts=license_conflicts
    )
    header, body = card_path.read_text("utf-8").split(_END_OF_HEADER, 1)
    write_text(card_path, header + _END_OF_HEADER + notices + body)
