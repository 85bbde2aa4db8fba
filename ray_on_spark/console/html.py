"""How a cluster, a status and a plan look in a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jinja2 import Template

_ROWS = 20
_CARD = Template(
    """<div style="border:1px solid #8885;border-radius:6px;padding:8px 12px;display:inline-block">
<b>{{ title }}</b>
{%- for text, link in links.items() if link %} · <a href="{{ link }}" target="_blank"
rel="noreferrer">{{ text }}</a>{% endfor %}
<table>{% for heading, lines in sections.items() if lines %}<tr>
<th style="text-align:left;vertical-align:top">{{ heading }}</th><td style="text-align:left">
{%- for line in lines[:rows] %}<div>{{ line }}</div>{% endfor %}
{%- if lines | length > rows %}and {{ lines | length - rows }} more{% endif -%}
</td></tr>{% endfor %}</table></div>""",
    autoescape=True,
)


def card(
    title: str,
    sections: Mapping[str, Sequence[str]],
    links: Mapping[str, str | None] | None = None,
) -> str:
    """A title with links, above a table with a row of lines for each section. All is escaped."""
    return _CARD.render(title=title, sections=sections, links=links or {}, rows=_ROWS)
