"""Numbers and lists as text, for messages and summaries."""

from collections.abc import Iterable
from typing import SupportsInt


def format_count(count: SupportsInt, noun: str) -> str:
    """Return `count` and `noun`, pluralised: "1 trial", "1,200 trials"."""
    return f"{int(count):,} {noun}{'' if int(count) == 1 else 's'}"


def format_number(value: float) -> str:
    """Return `value` to three significant digits, or to the nearest integer from 1,000."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def format_name_list(names: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` names, separated by commas, and the number omitted."""
    labels = [str(name) for name in names]
    suffix = f" and {len(labels) - limit:,} more" if len(labels) > limit else ""
    return ", ".join(labels[:limit]) + suffix
