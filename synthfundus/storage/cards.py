"""Rendering of Markdown model and dataset cards from Jinja templates."""

import re

from jinja2 import Environment, StrictUndefined


def render_card(template: str, **values: object) -> str:
    """Render `template` with `values`. An undefined variable raises an error."""
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(
        escape_markdown=_escape_markdown,
        format_percent=lambda fraction: f"{fraction:.1%}",
        format_number=_format_number,
        # For commands that a reader may paste into a shell.
        shell_word=lambda value: re.sub(r"[^\w.+-]", "", str(value)),
    )
    return environment.from_string(template).render(**values)


def _escape_markdown(value: object) -> str:
    """Collapse user-supplied text to one line, and escape its Markdown and HTML syntax."""
    return re.sub(r"([\\`*_\[\]<>|&!#$~])", r"\\\1", " ".join(str(value).split()))


def _format_number(value: float | None) -> str:
    if value is None:
        return "not measurable"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
