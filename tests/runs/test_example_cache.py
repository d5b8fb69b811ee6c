import shutil

import pytest

from workbench.core.paths import PACKAGE_DIRECTORY, get_bundled_directory
from workbench.core.registry import get_study
from workbench.runs import source_hash
from workbench.runs.example_cache import get_example_result, is_example_cached


def is_cached_after_editing(study, path):
    """Return whether a new process would use the cached example while `path` has one more line."""
    original = path.read_bytes()
    try:
        path.write_bytes(original + b"\n")
        source_hash.hash_study_source.cache_clear()
        return is_example_cached(study)
    finally:
        path.write_bytes(original)
        source_hash.hash_study_source.cache_clear()


@pytest.fixture
def source_copy(tmp_path, monkeypatch):
    """A copy of the workbench and its data, which the cache hashes in place of the originals."""
    shutil.copytree(
        PACKAGE_DIRECTORY, tmp_path / "copy/workbench", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copytree(get_bundled_directory("data"), tmp_path / "copy/data")
    monkeypatch.setattr(source_hash, "PACKAGE_DIRECTORY", tmp_path / "copy/workbench")
    monkeypatch.setattr(source_hash, "get_bundled_directory", (tmp_path / "copy").joinpath)
    return tmp_path / "copy"


def test_the_cache_is_invalidated_by_exactly_what_affects_a_result(source_copy, plugin_directory):
    study, package = get_study("toy"), source_copy / "workbench"
    source_hash.hash_study_source.cache_clear()
    assert not is_example_cached(study)
    assert get_example_result(study).sizes["step"] == 6
    layers = ["io", "core", "evaluation", "inference", "runs"]
    paths = [max((package / layer).rglob("*.py"), key=lambda path: len(path.parts)) for layer in layers]
    for path in [*paths, source_copy / "data/nile.csv", plugin_directory / "toy_study/study.py"]:
        assert not is_cached_after_editing(study, path), path
    for path in [package / "commands/main.py", package / "plotting/theme.py"]:
        assert is_cached_after_editing(study, path), path


def test_a_single_module_plugin_is_hashed(plugin_directory):
    study, path = get_study("smoothing"), plugin_directory / "smoothing_study.py"
    original_hash = source_hash.hash_study_source.__wrapped__(study)
    path.write_text(path.read_text() + "\n")
    assert source_hash.hash_study_source.__wrapped__(study) != original_hash
