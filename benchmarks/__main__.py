"""python -m benchmarks [NAME ...] [--recordings DIRECTORY] [--pydmbd CHECKOUT]"""

import argparse
import os
import pkgutil
import platform
import subprocess
import sys
from importlib import import_module
from pathlib import Path

names = [m.name for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if not m.name.startswith("_")]
parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; by default all")
parser.add_argument("--recordings", type=Path, help="directory of real recordings")
parser.add_argument("--pydmbd", type=Path, help="a checkout of pyDMBD, to time beside ours")
options = parser.parse_args()
if wrong := set(options.names) - set(names):
    parser.error(f"there is no benchmark {wrong.pop()!r}")

if len(options.names) == 1:
    print(f"\n## {options.names[0]} ({platform.machine()}, {os.cpu_count()} cores)", flush=True)
    import_module(f"benchmarks.{options.names[0]}").run(options)
else:
    # A process each, so that one peer's threads and memory cannot disturb the next.
    paths = [f"--{name}={path}" for name in ("recordings", "pydmbd") if (path := getattr(options, name))]
    codes = [
        subprocess.call([sys.executable, "-m", "benchmarks", name, *paths]) for name in options.names or names
    ]
    sys.exit(any(codes))
