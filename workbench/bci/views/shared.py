"""The colours and labels of the populations."""

from typing import Any

from workbench.plotting import theme

COLOURS = {"P+": theme.RED, "P-": theme.SKY, "P0": theme.GREY}


def format_label(name: Any) -> str:
    return str(name).replace("P-", "P−")
