"""The animation player. It runs in the browser (player.js), on data that are sent once."""

import html
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from bokeh.models import Column

from workbench.plotting.theme import make_html, make_stack

_SPEEDS = {0.25: "¼×", 0.5: "½×", 1: "1×", 2: "2×", 4: "4×"}


@cache
def _read_asset(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def make_player(
    slider: Any,
    title: str,
    tag: str = "animation-player",
    controls: str = "",
    body: str = "",
    assets: Sequence[Path] = (),
    height: int = 40,
) -> Column:
    """Return a player that writes its frame to a hidden Bokeh `slider`. Python learns it at each pause.

    A study can subclass the element as `tag`, in the scripts and stylesheets of `assets`, with the HTML
    of further `controls` and of a `body`.
    """
    paths = [Path(__file__).with_suffix(".js"), Path(__file__).with_suffix(".css"), *assets]
    scripts, stylesheets = ([_read_asset(p) for p in paths if p.suffix == kind] for kind in (".js", ".css"))
    speeds = "".join(f'<option value="{k}"{" selected" * (k == 1)}>{v}</option>' for k, v in _SPEEDS.items())
    markup = (
        f'<{tag} class="player" style="height:{height}px" data-slider="{slider.id}" '
        f'data-title="{html.escape(title)}"><div class="bar"><button class="play"></button>'
        f'<input class="scrub" type="range" min="0" step="1" value="0" aria-label="{html.escape(title)}">'
        f'<output class="clock"></output><select class="speed" aria-label="Speed">{speeds}</select>'
        f"{controls}</div>{body}</{tag}>"
    )
    # A <script> in a Div would not run, and an event handler does.
    loader = f'<style onload="{html.escape(chr(10).join(scripts))}"></style>'
    return make_stack(make_html(markup + loader, stylesheets, height=height), slider)
