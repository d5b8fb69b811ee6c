"""The entry point of the spikes study. It imports nothing slow."""

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study
from workbench.spikes.settings import Settings

STUDY = Study(
    name="spikes",
    title="Spike prediction",
    short_title="Spikes",
    question="How predictable are these spikes, and how small can they be stored?",
    menu_index=60,
    settings=Settings,
    run="workbench.spikes.study:run_study",
    metrics="workbench.spikes.study:compute_metrics",
    scores="workbench.spikes.study:compute_scores",
    conclusion="workbench.spikes.study:describe_conclusion",
    load_model="workbench.spikes.model:SpikePredictor.from_dataset",
    methods="workbench.spikes.study:describe_methods",
    views="workbench.spikes.views:build_sections",
    examples="workbench.spikes.examples:EXAMPLES",
    default_example="spiking-population",
    live_page=True,
    method_changes={
        "0.3.0": "The step size adapts to the data unless learning_rate is given. size covers at most "
        "2**22 bins, and count_size gives xz and zstd the better of two layouts."
    },
    tutorial=get_bundled_directory("notebooks") / "spikes.ipynb",
)
