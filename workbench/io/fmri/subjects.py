"""Subject labels from the paths of run tables."""

import re
from collections.abc import Sequence

from workbench.core.errors import WorkbenchError

_MAX_WILDCARDS = 4
_RUN_WORDS = "run|ses|sess|session|scan|visit|task|rest|bold|timeseries"
_SUBJECT_PATTERNS = (
    re.compile(r"(?:^|[/_])sub-([A-Za-z0-9]+)"),
    re.compile(r"(?<![a-z])(?:sub|subj|sbj|subject|participant|patient)[-_ ]?(\d+)", re.IGNORECASE),
    re.compile(r"(?<![a-z])(?:sub|subj|sbj|subject|participant|patient)[-_ ]([a-z]+\d+)", re.IGNORECASE),
    # A bare s or p may also mean session or part, so it counts only directly before a run's label.
    re.compile(rf"^[sp][-_]?(\d+)[-_ /]?(?:{_RUN_WORDS})", re.IGNORECASE),
)
_RUN_LABEL = re.compile(rf"(?<![a-z])(?:{_RUN_WORDS})[-_ ]?\d+", re.IGNORECASE)


def _match_subjects(paths: Sequence[str], pattern: str) -> list[str]:
    """Return the text at `{subject}` in each path. A URL can set `pattern`, so it is not a regex."""
    if pattern.count("{subject}") != 1 or pattern.count("*") > _MAX_WILDCARDS:
        raise WorkbenchError(
            f"subject_pattern={pattern!r} must hold {{subject}} once, and at most {_MAX_WILDCARDS} * for any "
            "text, as in {subject}_run*"
        )
    expression = re.escape(pattern).replace(r"\*", ".*?").replace(r"\{subject\}", "([^/]+?)")
    subjects = []
    for path in paths:
        if not (match := re.fullmatch(expression, path)):
            raise WorkbenchError(
                f"subject_pattern={pattern!r} does not match {path!r}, a path without its suffix"
            )
        subjects.append(match[1])
    return subjects


def parse_subjects(paths: Sequence[str], subject_pattern: str | None = None) -> tuple[list[str], list[str]]:
    """Return the subject of each relative path, and the paths whose subject had to be guessed.

    Spellings of one identifier, such as `sub-01` and `Subject1`, get one label. A guess is the top directory
    or the file's name, without any run or session number.
    """
    if subject_pattern:
        return _match_subjects(paths, subject_pattern), []
    subjects, guessed_paths = [], []
    label_by_identifier: dict[str, str] = {}
    for path in paths:
        if match := next(filter(None, (pattern.search(path) for pattern in _SUBJECT_PATTERNS)), None):
            subjects.append(label_by_identifier.setdefault(match[1].lstrip("0"), f"sub-{match[1]}"))
        else:
            name = path.partition("/")[0]
            subjects.append(_RUN_LABEL.sub("", name).strip("-_ ") or name)
            guessed_paths.append(path)
    return subjects, guessed_paths
