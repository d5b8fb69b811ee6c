"""The real recordings that the benchmarks score, by the names in the manual."""

import numpy as np

import workbench as wb

SHUFFLED = ", shuffled"


def shuffle_steps(recording):
    """Return a null: each channel's observed values in a random order of its own."""
    signal, rng = recording["signal"].values.copy(), np.random.default_rng(0)
    for values in np.moveaxis(signal, 2, 0):
        is_observed = ~np.isnan(values)
        values[is_observed] = rng.permutation(values[is_observed])
    return recording.assign(signal=recording["signal"].copy(data=signal))


def make_second_split(recording):
    """Return a split of studyforrest whose test subjects influenced no design choice."""
    roles = {
        "train": ((1, 3, 4, 5, 10, 15, 16, 17), (1, 2, 6, 7, 8)),
        "validation": ((2, 6), (3,)),
        "test": ((9, 14, 18, 19, 20), (4, 5)),
    }
    masks = [
        recording.subject.isin([f"sub-{number:02}" for number in subjects]) & recording.segment.isin(segments)
        for subjects, segments in roles.values()
    ]
    return recording.assign_coords(split=("trial", np.select(masks, list(roles), "unused")))


def load_recording(directory, name):
    """Return the recording called `name`, or its null if the name ends with `SHUFFLED`."""
    if name.endswith(SHUFFLED):
        return shuffle_steps(load_recording(directory, name.removesuffix(SHUFFLED)))

    def load_track(**options):
        return wb.load(directory / "linear-track-spikes.csv", time_range=(4425, 5375), **options)

    def load_film_run():
        forrest = wb.load(directory / "forrest.nc")
        return wb.load(forrest["signal"].values[20, : int(forrest["length"][20])])

    def load_maze(split):
        maze = wb.load(directory / "maze.nc")
        return maze.isel(trial=maze["split"].values == split)

    loaders = {
        "Digits": lambda: wb.load("digits"),
        "Grasshopper": lambda: wb.load("grasshopper"),
        "Nile": lambda: wb.load("nile"),
        "Resting fMRI": lambda: wb.load("resting-fmri"),
        "Sleep EEG": lambda: wb.load(directory / "eeg.nc", time_range=(420, 480)),
        "One film run": load_film_run,
        "Film fMRI": lambda: wb.load(directory / "forrest.nc"),
        "Film fMRI, second split": lambda: make_second_split(wb.load(directory / "forrest.nc")),
        "Maze": lambda: load_maze("train"),
        "Maze, test trials": lambda: load_maze("test"),
        "Reaches": lambda: wb.load(directory / "reach.nc"),
        "Track": lambda: load_track(bin_width=0.25, behaviour=directory / "linear-track-position.csv"),
        "Track, 20 ms": lambda: load_track(bin_width=0.02),
        "Head direction": lambda: wb.load(directory / "head-direction.nwb", bin_width=0.1).sel(
            variable=["ry"]
        ),
    }
    return loaders[name]()
