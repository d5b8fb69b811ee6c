"""Install the plugin distributions in this directory, and expose them to one test at a time."""

import contextlib
import os
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from workbench.core import registry


def install_distribution(name, site_directory):
    """Build the wheel of `name` offline, unpack it into `site_directory`, and return that directory."""
    builder = WheelBuilder(str(Path(__file__).parent / name))
    (wheel,) = builder.build(directory=str(site_directory), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site_directory)
    Path(wheel).unlink()
    return site_directory


def _clear_registry_caches():
    registry._find_entry_points.cache_clear()
    registry.get_studies.cache_clear()


@contextlib.contextmanager
def add_site_directory(site_directory):
    """Put `site_directory` on the import path of this process and its children during the block."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(site_directory)
            patch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
            _clear_registry_caches()
            yield
    finally:
        _clear_registry_caches()
