from workbench.plotting.theme import make_figure, make_text


def _plot_paths(result):
    plot = make_figure("step", "position")
    for path in result["path"].values:
        plot.line(list(range(len(path))), path)
    return plot


def build_sections(result):
    return {"Paths": _plot_paths, "Length": lambda result: make_text(f"{result.sizes['step']} positions")}


def build_preview(partial_result):
    return make_text(f"So far {partial_result.sizes['step']} positions")
