"""A study of two random walks, which sleeps instead of computing and fails on request."""

import workbench as wb
from toy_study.settings import Settings

STUDY = wb.Study(
    name="toy",
    title="Toy",
    question="Where do two random walks end?",
    settings=Settings,
    run="toy_study.study:run_study",
    metrics="toy_study.study:compute_metrics",
    scores="toy_study.study:compute_scores",
    conclusion="toy_study.study:describe_conclusion",
    methods="toy_study.study:describe_methods",
    export="toy_study.study:export_endpoints",
    dry_run="toy_study.study:describe_dry_run",
    views="toy_study.views:build_sections",
    preview="toy_study.views:build_preview",
    default_example="nile",
)
