import click

from workbench.commands._terminal import print_text


@click.command()
def command() -> None:
    from workbench.core.progress import open_progress
    from workbench.core.registry import get_studies
    from workbench.runs.example_cache import get_example_result

    studies = [study for study in get_studies().values() if study.has_example]
    for study in studies:
        print_text(f"Preparing {study.name}")
        with open_progress(True) as progress:
            get_example_result(study, progress=progress)
