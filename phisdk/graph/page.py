"""The explanation as a page: a lane for each place, with the transfers between them."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from phisdk.core.place import CPU, Place
from phisdk.graph.summary import Launch, Summary, Transfer, printable

_HUES = (215, 150, 280, 185, 330)
_HOST_HUE = 30
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
summary { cursor: pointer; margin: .5rem 0 }
dl { display: flex; flex-wrap: wrap; gap: .5rem 2rem; margin: 0 }
dl div { display: flex; flex-direction: column-reverse }
dd { margin: 0; font-size: 1.3rem; font-weight: 600 }
dt, small { color: light-dark(#555, #b5b5b5); font-size: .85rem }
.lanes { display: grid; grid-template-columns: repeat(var(--lanes), minmax(0, 1fr)); gap: 3px 1rem }
.place { position: sticky; top: 0; padding: .25rem .6rem; border-radius: 4px; font-weight: 600;
  color: white; background: hsl(var(--hue) 70% 34%) }
.op { padding: .25rem .6rem; border-left: 4px solid hsl(var(--hue) 70% 48%); border-radius: 4px;
  background: hsl(var(--hue) 70% 50% / .12) }
.op code { display: block; font-size: .75rem }
.part { display: inline-block; margin: 1px 2px; padding: 0 .4rem; border-radius: 1rem;
  font-size: .8rem; background: hsl(var(--hue) 70% 50% / .25) }
.transfer { grid-column: 1 / -1; padding: .15rem .6rem; text-align: center;
  border: 1px dashed #888; border-radius: 4px }
.crossing { border: 1px solid #c33; background: #cc333314 }
"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def page(title: str, programs: Sequence[Summary]) -> str:
    steps = [step for program in programs for step in (*program.steps, *program.folded)]
    used = {
        x for s in steps for x in ([s.place] if isinstance(s, Launch) else [s.source, s.target])
    }
    places = sorted(used, key=lambda place: (place is CPU, place))
    sections = [_section(at, program, places) for at, program in enumerate(programs, 1)]
    return f"""<!DOCTYPE html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(title)}</title><style>{_STYLE}</style>
<h1>{_text(title)}</h1>
{"".join(sections) or "<p>No compiled program ran.</p>"}
</html>
"""


def _section(number: int, program: Summary, places: list[Place]) -> str:
    figures = {
        "ops recorded": program.recorded,
        "launches": program.launches,
        "bytes moved a run": program.bytes_moved,
        "runs": program.runs,
    }
    items = "".join(f"<div><dt>{name}</dt><dd>{n:,}</dd></div>" for name, n in figures.items())
    parts = [f"<h2>Program {number}</h2><dl>{items}</dl>"]
    if program.folded:
        parts.append(
            f"<details><summary>Once, and again when a weight changes: {len(program.folded):,} "
            f"steps</summary>{_lanes(program.folded, places)}</details>"
        )
    opened = " open" if number <= 3 else ""
    parts.append(
        f"<details{opened}><summary>Each run</summary>{_lanes(program.steps, places)}</details>"
    )
    return "\n".join(parts)


def _lanes(steps: Sequence[Launch | Transfer], places: list[Place]) -> str:
    def style(place: Place, row: int) -> str:
        lane = places.index(place)
        hue = _HOST_HUE if place is CPU else _HUES[lane % len(_HUES)]
        return f'style="--hue:{hue};grid-area:{row}/{lane + 1}"'

    cells = [f'<div class="place" {style(place, 1)}>{_text(place)}</div>' for place in places]
    for row, step in enumerate(steps, 2):
        if isinstance(step, Launch):
            cells.append(f'<div class="op" {style(step.place, row)}>{_launch(step)}</div>')
        else:
            cells.append(_transfer(step, row, places))
    body = "\n".join(cells)
    return f'<div class="lanes" style="--lanes:{len(places) or 1}">{body}</div>'


def _launch(step: Launch) -> str:
    parts = "".join(f'<span class="part">{_text(part)}</span>' for part in step.parts)
    details = " · ".join(
        map(_text, filter(None, [step.source, f"kernel: {step.kernel}", step.reason]))
    )
    return (
        f"<b>{_text(step.op)}</b> {parts} <small>{details}</small><code>{_text(step.call)}</code>"
    )


def _transfer(step: Transfer, row: int, places: list[Place]) -> str:
    direction = places.index(step.target) - places.index(step.source)
    arrow = "→ " if direction > 0 else "← " if direction else ""
    kept = " · kept between runs" if step.kept else ""
    kind = "transfer crossing" if direction and not step.kept else "transfer"
    return (
        f'<div class="{kind}" style="grid-row:{row}"><b>{arrow}{_text(step.title)}: '
        f"{step.nbytes:,} bytes</b> "
        f"<small>{_text(step.what)} · {_text(step.reason)}{kept}</small></div>"
    )
