"""`wb.plot`, `wb.export`, and the export of what a page shows. See docs/figures.md."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import holoviews as hv
import panel as pn
import xarray as xr

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.results import is_sweep
from workbench.io.export import write_csv
from workbench.io.output_file import OutputFile
from workbench.io.relocation import list_recorded_inputs
from workbench.plotting.holoviews_plots import convert_rows, get_options
from workbench.plotting.sections import Section, Sections, get_sections, load_notebook_extension
from workbench.plotting.tables import tabulate_rows
from workbench.plotting.view import Card, Rows, View, arrange_in_rows, list_cards
from workbench.plotting.view_pane import mark_pinned
from workbench.runs.api import load_result
from workbench.runs.sweep_view import SWEEP_SECTIONS

FORMATS = ("pdf", "svg", "png")
_COLUMN_WIDTHS_MM = {"single": 89, "double": 183}
_MIN_WIDTH_MM, _MAX_WIDTH_MM = 60, 500


def _get_rows(section: Any, title: str = "") -> Rows:
    """Return what a built section shows. That of a plugin is searched for HoloViews objects."""
    if hasattr(section, "get_rows"):
        return convert_rows(section.get_rows())
    cards = []
    for pane in pn.panel(section).select(pn.pane.HoloViews):
        is_layout = isinstance(pane.object, hv.Layout | hv.NdLayout)
        for part in pane.object.values() if is_layout else [pane.object]:
            part = part[()] if isinstance(part, hv.DynamicMap) and not part.kdims else part
            part = part.last if isinstance(part, hv.HoloMap) else part
            if isinstance(part, hv.Table):
                cards.append(Card(part.label or title, "", table=part.dframe()))
            elif isinstance(part, hv.Element | hv.Overlay | hv.NdOverlay):
                cards.append(Card(get_options(part).get("title") or title, "", [part]))
    return arrange_in_rows(cards)


def _has_content(rows: Rows) -> bool:
    return any(card.plots or card.table is not None for card in list_cards(rows))


def _draw_section(result: xr.Dataset, title: str, section: Section, selection: Mapping[str, Any]) -> Rows:
    if isinstance(section, View):
        return convert_rows(section.draw_selection(result, selection))
    if selection:
        raise WorkbenchError(
            f"{next(iter(selection))}= does not apply to {title!r}, which takes no selection"
        )
    return _get_rows(section(result), title)


def _find_sections(result: xr.Dataset, titles: Sequence[str] | None) -> Sections:
    sections = SWEEP_SECTIONS if is_sweep(result) else get_sections(result)
    for title in titles or ():
        if title not in sections:
            raise make_choice_error("view", title, sections)
    return {title: sections[title] for title in titles} if titles else sections


def _make_empty_view_error(title: str) -> WorkbenchError:
    return WorkbenchError(f"the view {title!r} has no HoloViews plot for this result")


def _display_plot(plot: Any) -> Any:
    return pn.pane.HoloViews(plot, sizing_mode="stretch_width")._repr_mimebundle_()


def plot(result: Any, view: str | None = None, **selection: Any) -> Any:
    """Return one view of a result as a HoloViews object, to restyle or compose.

    Parameters
    ----------
    result : xarray.Dataset or path
        A result of `run` or `sweep`, or the path of a saved one.
    view : str, optional
        The title of a tab on the study's page, such as ``"Forecast"``. By default, the first.
    **selection
        What the view's controls choose, such as ``channel="LHip"`` or ``time_range=(60, 90)``.

    Returns
    -------
    holoviews.Overlay, holoviews.Table or holoviews.Layout
        A Layout if the view has several plots. It is styled for Bokeh, and also for matplotlib if that
        backend is loaded.

    See Also
    --------
    export, view
    """
    result = load_result(result)
    title, section = next(iter(_find_sections(result, None if view is None else [view]).items()))
    if not _has_content(rows := _draw_section(result, title, section, selection)):
        raise _make_empty_view_error(title)
    plots = []
    for card in list_cards(rows):
        parts = card.plots or ([] if card.table is None else [hv.Table(card.table)])
        # HoloViews formats a title as a template.
        titles = [card.full_title.replace("{", "{{").replace("}", "}}"), *[""] * len(parts)]
        plots += [part.opts(title=text, backend="bokeh") for part, text in zip(parts, titles, strict=False)]
    if hv.Store.current_backend == "matplotlib":
        from workbench.plotting.matplotlib_options import add_matplotlib_options

        plots = [add_matplotlib_options(part) for part in plots]
    if load_notebook_extension():  # `hv.extension` would also change the backend and the notebook's completer
        hv.Store.set_display_hook("html+js", hv.core.Dimensioned, _display_plot)
    if len(plots) == 1:
        return plots[0]
    column_count = min(len(list_cards([row])) or len(plots) for row in rows)
    return (
        hv.Layout(plots)
        .cols(column_count)
        .opts(backend="bokeh", sizing_mode="stretch_width", shared_axes=False)
    )


def _parse_width(width: str | float) -> float:
    try:
        millimetres = float(_COLUMN_WIDTHS_MM.get(str(width), width))
    except (TypeError, ValueError):
        millimetres = 0
    if not _MIN_WIDTH_MM <= millimetres <= _MAX_WIDTH_MM:
        raise WorkbenchError(
            f"width={width!r} must be single, double, or from {_MIN_WIDTH_MM} to {_MAX_WIDTH_MM} millimetres"
        )
    return millimetres


def _write_rows(rows: Rows, output: OutputFile, width_mm: float) -> Path:
    with output.write() as temporary_path:
        if output.path.suffix.lower() == ".csv":
            write_csv(tabulate_rows(rows), temporary_path)
        else:
            from workbench.plotting.paper_figure import save_figure  # matplotlib is slow to import

            save_figure(rows, temporary_path, width_mm)
    return output.path


def _draw_figures(
    result: xr.Dataset, view: str | Sequence[str] | None, selection: dict[str, Any]
) -> dict[str, Rows]:
    """Return the rows of each view by file name. Each view takes the part of `selection` that it knows."""
    titles = [view] if isinstance(view, str) else view
    sections, figures = _find_sections(result, titles), {}
    keywords = {title: s.list_keywords() if isinstance(s, View) else [] for title, s in sections.items()}
    known = dict.fromkeys(name for names in keywords.values() for name in names)
    if unknown := [name for name in selection if name not in known]:
        raise WorkbenchError(
            f"{unknown[0]}= does not apply; these views take {', '.join(known) or 'no selection'}"
        )
    for index, (title, section) in enumerate(sections.items()):
        rows = _draw_section(
            result, title, section, {k: v for k, v in selection.items() if k in keywords[title]}
        )
        name = re.sub(r"\W+", "-", f"{result.attrs['study']} {title}".lower()).strip("-")[:100]
        if _has_content(rows):
            figures[f"{name}-{index + 1}" if name in figures else name] = rows
        elif titles:
            raise _make_empty_view_error(title)
    return figures


def export(
    result: Any,
    directory: str | os.PathLike[str],
    format: str = "pdf",
    *,
    view: str | Sequence[str] | None = None,
    width: str | float = "double",
    overwrite: bool = False,
    **selection: Any,
) -> list[Path]:
    """Write each view of a result as a figure for a paper, with its numbers as CSV. It needs no browser.

    Parameters
    ----------
    result : xarray.Dataset, path or HoloViews object
        A result of `run` or `sweep`, the path of a saved one, or a plot such as `plot` returns.
    directory : str or path
        It is created if necessary. Files are named ``STUDY-VIEW.FORMAT`` and ``STUDY-VIEW.csv``.
    format : {"pdf", "svg", "png"}, default "pdf"
        Text stays editable in PDF and SVG. PNG has 600 dots per inch.
    view : str or list of str, optional
        The titles of the views. By default, all.
    width : {"single", "double"} or float, default "double"
        A journal's column (89 mm), two columns (183 mm), or millimetres.
    overwrite : bool, default False
        Replace files of the same name. By default, the new files are numbered instead.
    **selection
        What the views' controls choose, as for `plot`.

    Returns
    -------
    list of pathlib.Path
        The files that were written.
    """
    if format not in FORMATS:
        raise make_choice_error("format", format, FORMATS)
    width_mm, directory, inputs = _parse_width(width), Path(directory).expanduser(), []
    if directory.exists() and not directory.is_dir():
        raise WorkbenchError(f"{directory} is a file; give a directory for the figures")
    if isinstance(result, hv.core.Dimensioned):
        if view or selection:
            raise WorkbenchError("view= and a selection apply to a result; give them to wb.plot instead")
        figures = {"figure": _get_rows(result)}
    else:
        result = load_result(result)
        figures, inputs = _draw_figures(result, view, selection), list_recorded_inputs(result.attrs)
    if not any(map(_has_content, figures.values())):
        raise WorkbenchError("there is no HoloViews plot to export")
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for name, rows in figures.items():
        path = directory / f"{name}.{format}"
        naming: dict[str, Any] = {"default_name": str(path), "companion_suffixes": (".csv",)}
        figure = OutputFile(path if overwrite else None, None, inputs, overwrite=overwrite, **naming)
        paths.append(_write_rows(rows, figure, width_mm))
        table = OutputFile(figure.path.with_suffix(".csv"), None, inputs, overwrite=overwrite)
        paths.append(_write_rows(rows, table, width_mm))
    return paths


def list_export_formats(section: Any) -> tuple[str, ...]:
    """Return the suffixes, without a dot, that `export_section` can write for a built section."""
    if not (hasattr(section, "get_rows") or _get_rows(section)):
        return ()
    return (*FORMATS, "csv", *(("gif", "mp4") if hasattr(section, "save_movie") else ()))


def export_section(section: Any, path: Path, pinned_section: Any = None) -> None:
    """Write what a built section shows, in the format of `path`'s suffix, above any `pinned_section`."""
    if (suffix := path.suffix.lower()[1:]) in ("gif", "mp4"):
        section.save_movie(path)
        return
    if suffix not in (*FORMATS, "csv"):
        raise make_choice_error("format", suffix, (*FORMATS, "csv"))
    rows = _get_rows(section) + ([] if pinned_section is None else mark_pinned(_get_rows(pinned_section)))
    if not _has_content(rows):
        raise WorkbenchError("this view has nothing to export yet")
    _write_rows(rows, OutputFile(path, None), _COLUMN_WIDTHS_MM["double"])
