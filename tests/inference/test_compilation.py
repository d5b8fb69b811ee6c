"""The disk cache of `jit`, across processes."""

import os
import subprocess
import sys

MODULES = {
    "__init__": "",
    "leaf": "@jit()\ndef get_value():\n    return 1\n",
    "middle": "from example import leaf\n@jit()\ndef double_value():\n    return 2 * leaf.get_value()\n",
    "caller": "from example.middle import double_value\n@jit()\ndef call():\n    return double_value()\n",
    "unrelated": "",
}
SCRIPT = "from example.caller import call; print(call(), sum(call.stats.cache_hits.values()))"


def call_in_subprocess(directory):
    """Return the caller's value and its cache hit count."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache"), "NUMBA_DISABLE_JIT": "0"}
    # Python's bytecode cache misses an edit of the same size within the same second.
    command = [sys.executable, "-B", "-c", SCRIPT]
    output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
    return tuple(map(int, output.split()))


def test_cache_is_reused_until_an_indirect_callee_changes(tmp_path):
    package = tmp_path / "example"
    package.mkdir()
    for name, source in MODULES.items():
        (package / f"{name}.py").write_text(f"from workbench.core.compilation import jit\n{source}")
    assert call_in_subprocess(tmp_path) == (2, 0)
    assert call_in_subprocess(tmp_path) == (2, 1)

    leaf = package / "leaf.py"
    leaf.write_text(leaf.read_text().replace("return 1", "return 5"))
    assert call_in_subprocess(tmp_path) == (10, 0)

    (package / "unrelated.py").write_text("VALUE = 1\n")
    assert call_in_subprocess(tmp_path) == (10, 1)
