import signal
import subprocess
import sys
import time

import psutil
from click.testing import CliRunner

from workbench.commands.main import main
from workbench.runs.run_store import list_runs


def wait_until(condition, timeout_seconds=90):
    """Poll `condition`, and return its first true value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.03)
    return value


def invoke_command(*arguments, succeeds=True):
    """Run a command in this process, and return its output."""
    outcome = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (outcome.exit_code == 0) == succeeds, outcome.output
    return outcome.output


def spawn_command(*arguments, **options):
    """Start a command in a subprocess, which receives SIGINT even if the tests run as a background job."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    argv = [sys.executable, "-m", "workbench", *map(str, arguments)]
    return psutil.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_for_newest_run():
    return wait_until(list_runs)[0]


def has_checkpoint(run):
    return any(run.checkpoint_directory.glob("[!.]*.npz"))


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_listening_addresses(*processes):
    sockets = (socket for process in processes for socket in process.net_connections("inet"))
    return {socket.laddr.ip for socket in sockets if socket.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}
