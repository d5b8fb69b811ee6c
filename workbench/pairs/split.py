"""Division of a recording into training, validation and test spans."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.recording import get_trial_lengths
from workbench.pairs.settings import GROUPINGS

ROLES = ("train", "validation", "test")
MIN_STEPS = 20  # in a span
MAX_STEPS = 1024  # longer spans are subdivided, which bounds memory
GAP_STEPS = 16  # about one haemodynamic response
_TIME_BLOCKS = 6


class Span(NamedTuple):
    trial: int
    start: int
    stop: int

    @property
    def steps(self) -> int:
        return self.stop - self.start

    def subdivide(self, parts: int) -> list["Span"]:
        edges = [self.start + self.steps * part // parts for part in range(parts + 1)]
        return [Span(self.trial, start, stop) for start, stop in pairwise(edges)]


@dataclass(frozen=True)
class Split:
    spans: dict[str, list[Span]]  # by role
    labels: dict[str, np.ndarray]  # each trial's subject, segment and so on
    disjoint_labels: tuple[str, ...]  # the labels whose levels must not be shared between roles
    policy: str
    validates_on_training_trials: bool = False
    has_guessed_subjects: bool = False

    def get_all_spans(self) -> list[Span]:
        return [span for role in ROLES for span in self.spans[role]]

    def get_levels(self, label: str, role: str) -> list[str]:
        return sorted({str(self.labels[label][span.trial]) for span in self.spans[role]})

    def group_spans(self, role: str, label: str, min_level_count: int) -> dict[str, list[Span]]:
        """Return a role's spans by `label`, or in consecutive blocks of time where it has too few levels."""
        spans = self.spans[role]
        if label in self.labels and len(levels := self.get_levels(label, role)) >= min_level_count:
            return {level: [p for p in spans if self.labels[label][p.trial] == level] for level in levels}
        parts = -(-_TIME_BLOCKS // len(spans))
        spans = [part for p in spans for part in p.subdivide(max(1, min(parts, p.steps // MIN_STEPS)))]
        blocks = np.array_split(np.arange(len(spans)), min(len(spans), _TIME_BLOCKS))
        return {f"block {n + 1}": [spans[i] for i in block] for n, block in enumerate(blocks)}


def _get_labels(recording: xr.Dataset) -> dict[str, np.ndarray]:
    """Return the trial labels. Without segment labels, trials with the same stimulus share a segment."""
    labels = {
        name: recording[name].values.astype(str)
        for name in (*GROUPINGS, "episode")
        if name in recording.variables and recording[name].dims == ("trial",)
    }
    if "episode" in labels:  # the clips of one episode or film belong together
        labels["segment"] = labels.pop("episode")
    if "segment" not in labels and "inputs" in recording:
        prefixes = (trial[:64].values.tobytes() for trial in recording["inputs"].variable)
        labels["segment"] = np.array([hashlib.sha256(data).hexdigest()[:8] for data in prefixes])
    return labels


def _allocate_roles(count: int) -> list[str]:
    if count == 2:
        return ["train", "test"]
    validation, test = max(1, round(0.13 * count)), max(1, round(0.2 * count))
    return ["train"] * (count - validation - test) + ["validation"] * validation + ["test"] * test


def _slice_role(span: Span, role: str, fractions: Sequence[float]) -> Span:
    """Return a role's consecutive fraction of `span`, with `GAP_STEPS` between roles."""
    index = ROLES.index(role)
    usable = span.steps - GAP_STEPS * (len(fractions) - 1)
    start, stop = (round(usable * sum(fractions[:n])) + index * GAP_STEPS for n in (index, index + 1))
    return Span(span.trial, start, stop)


def _read_split(recording: xr.Dataset, trials: list[Span]) -> dict[str, list[Span]]:
    if recording["split"].dims != ("trial",):
        raise WorkbenchError(f"split has axes {recording['split'].dims}; it needs one value for each trial")
    role = recording["split"].values.astype(str)
    if unknown_roles := sorted(set(role.tolist()) - {*ROLES, "unused"}):
        raise WorkbenchError(f"split holds {unknown_roles[0]!r}; use train, validation, test or unused")
    return {name: [span for span in trials if role[span.trial] == name] for name in ROLES}


def _choose_split(
    trials: list[Span], labels: dict[str, np.ndarray], requested: list[str], rng: np.random.Generator
) -> Split:
    role: dict[Span, str] = {}
    held_out, shared_stimulus = [], False
    for name in requested:
        level = {span: labels[name][span.trial] for span in role or trials}
        levels = list(dict.fromkeys(level.values()))
        if len({(level[span], role[span]) for span in role}) == len(levels):
            held_out.append(name)  # nested in a label that is already held out
        elif name == "segment" and len(levels) < 3:
            shared_stimulus = True
        elif len(levels) > 1:
            # Neighbouring segments resemble each other, so the last ones are held out.
            order = levels if name == "segment" else rng.permutation(levels)
            roles = _allocate_roles(len(levels))
            if role and "validation" not in role.values():
                roles = ["train" if level_role == "validation" else level_role for level_role in roles]
            role_by_level = dict(zip(order, roles, strict=True))
            role = {
                p: role_by_level[v]
                for p, v in level.items()
                if role.get(p, role_by_level[v]) == role_by_level[v]
            }
            held_out.append(name)
    if not held_out and len(trials) >= 5:
        role = dict(zip(trials, _allocate_roles(len(trials)), strict=True))
    spans = {name: [p for p in role if role[p] == name] if role else trials for name in ROLES}
    reuses_training_trials = not spans["validation"]
    if reuses_training_trials:
        spans["validation"] = spans["train"]
    policy = " and ".join(f"{name}s" for name in held_out) or "later trials"
    if shared_stimulus or not role:
        spans = {name: [_slice_role(p, name, (0.6, 0.2, 0.2)) for p in spans[name]] for name in ROLES}
        policy = (f"{policy}, and " if role else "") + f"later time after a gap of {GAP_STEPS} steps"
    elif reuses_training_trials:
        spans |= {name: [_slice_role(p, name, (0.8, 0.2)) for p in spans[name]] for name in ROLES[:2]}
    return Split(spans, labels, tuple(held_out), f"Held out: {policy}.", reuses_training_trials)


def make_split(recording: xr.Dataset, hold_out: Sequence[str], seed: int) -> Split:
    """Return the recording's own `split`, or else one that keeps apart what `hold_out` names."""
    labels = _get_labels(recording)
    for name in {"site", "dataset"} & set(hold_out) - set(labels):
        raise WorkbenchError(f"hold_out={name} needs a coordinate {name!r} with a value for each trial")
    requested = [name for name in GROUPINGS if name in hold_out and name in labels]
    trials = [
        Span(trial, 0, int(n)) for trial, n in enumerate(get_trial_lengths(recording)) if n >= MIN_STEPS
    ]
    if not trials:
        raise WorkbenchError(f"too little data for a split: no trial has {MIN_STEPS} steps")
    if "split" in recording.variables:
        # With one subject, the split cannot be disjoint in subjects.
        claimed = tuple(name for name in requested if name != "subject" or len(set(labels[name])) > 1)
        split = Split(_read_split(recording, trials), labels, claimed, "The recording's own split.")
    else:
        split = _choose_split(trials, labels, requested, np.random.default_rng(seed))
    for role, spans in split.spans.items():
        spans[:] = [
            part for p in spans if p.steps >= MIN_STEPS for part in p.subdivide(-(-p.steps // MAX_STEPS))
        ]
        step_count, min_step_count = sum(p.steps for p in spans), MIN_STEPS * (3 if role == "train" else 1)
        if step_count < min_step_count:
            raise WorkbenchError(
                f"too little data for a split: the {role} set has {step_count} usable steps "
                f"and needs {min_step_count}, "
                f"in spans of {MIN_STEPS} or more. {split.policy} Add subjects or use longer runs"
            )
    return replace(
        split, has_guessed_subjects="subject" in labels and "guessed" in recording["subject"].attrs
    )
