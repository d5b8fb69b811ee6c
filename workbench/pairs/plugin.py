"""The entry point of the pairs study. Slow imports are deferred."""

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study
from workbench.pairs.settings import Settings

STUDY = Study(
    name="pairs",
    title="fMRI pair operator",
    short_title="Pairs",
    question="Do pairs of parcels predict fMRI better than simple models do?",
    menu_index=50,
    settings=Settings,
    run="workbench.pairs.study:run_study",
    metrics="workbench.pairs.study:compute_metrics",
    scores="workbench.pairs.study:compute_scores",
    conclusion="workbench.pairs.study:describe_conclusion",
    load_model="workbench.pairs.model:load_model",
    methods="workbench.pairs.study:describe_methods",
    views="workbench.pairs.views:build_sections",
    export="workbench.pairs.study:export_documents",
    dry_run="workbench.pairs.dry_run:describe_dry_run",
    examples="workbench.pairs.examples:EXAMPLES",
    default_example="planted-pairs",
    method_changes={
        "0.3.0": "Forecasts adapt by recursive least squares, claims must beat adaptive_var, long_ar and "
        "surrogates, training stops once it is futile, missing signal and stimulus values are imputed, "
        "the map discounts shared signals, and test data affect "
        "neither scaling nor the choice of parcels."
    },
    tutorial=get_bundled_directory("notebooks") / "pairs.ipynb",
)
