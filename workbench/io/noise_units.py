"""Leave out the units that a spike sorter or a curator labelled as noise."""

from collections.abc import Collection, Sequence

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.io.names import split_words
from workbench.io.options import ReadOptions

_QUALITY_SUFFIXES = ("quality", "group", "groups", "label", "labels")  # as in cluster_group and KSLabel


def is_quality_name(name: str) -> bool:
    """Return whether a column or an array called `name` may hold labels such as good, mua and noise."""
    return "".join(split_words(name)).endswith(_QUALITY_SUFFIXES)


def is_noise_label(label: object) -> bool:
    text = label.decode(errors="replace") if isinstance(label, bytes) else label
    return isinstance(text, str) and text.strip().lower() == "noise"


def exclude_noise_units(
    names: Sequence[str], noise_units: Collection[str], options: ReadOptions, source: str
) -> tuple[ReadOptions, list[str]]:
    """Return `options` with `channels` set to the other units, and notes. An explicit selection is kept."""
    if not noise_units or options.channels:
        return options, []
    if not (kept_units := [name for name in names if name not in noise_units]):
        raise WorkbenchError(f"every unit in {source} is labelled noise; select units with channels=")
    excluded = format_name_list(name for name in names if name in noise_units)
    note = f"Units labelled noise are left out ({excluded}); channels= selects any unit."
    return options.replace(channels=kept_units), [note]
