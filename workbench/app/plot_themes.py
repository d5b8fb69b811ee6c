"""The Bokeh themes that match the page's light and dark colours."""

from bokeh.themes import Theme


def _build_theme(text: str, line: str, background: str) -> Theme:
    def style_text(*prefixes: str) -> dict[str, str]:
        return {f"{prefix}text_color": text for prefix in prefixes}

    axis_lines = {"axis_line_color": line, "major_tick_line_color": line, "minor_tick_line_color": None}
    attributes = {
        "Plot": {
            "background_fill_color": background,
            "border_fill_color": background,
            "outline_line_color": None,
        },
        "Axis": style_text("axis_label_", "major_label_") | axis_lines,
        "Grid": {"grid_line_color": line, "grid_line_alpha": 0.3},
        "Legend": style_text("label_", "title_") | {"background_fill_color": background},
        "BaseColorBar": style_text("major_label_", "title_") | {"background_fill_color": background},
        "Title": style_text(""),
    }
    return Theme(json={"attrs": attributes})


PLOT_THEMES = {  # by whether the page is dark
    False: _build_theme("#212121", "#999999", "#ffffff"),
    True: _build_theme("#eeeeee", "#777777", "#121212"),
}
