"""List, register and probe Jupyter kernels, and launch a stored run in one."""

import ast
import contextlib
import json
import math
import os
import queue
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager
from jupyter_core.utils import run_sync

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.paths import get_workspace_directory
from workbench.runs import processes
from workbench.runs.run_store import START_TIMEOUT_SECONDS, Run, read_last_log_line

CURRENT_ENVIRONMENT_KERNEL = "workbench"  # the environment that this process runs in, which needs no set-up
_LAUNCH_ARGUMENTS = ["-m", "ipykernel_launcher", "-f", "{connection_file}", "--HistoryManager.enabled=False"]
# With any transport, ipykernel listens on a TCP port for the output of forked processes, and has no option to
# disable it. The port is closed here, and forked processes write to the standard file descriptors instead.
CLOSE_PORT_CODE = """\
import contextlib, os, sys
with contextlib.suppress(AttributeError):
    _iopub_thread = get_ipython().kernel.iopub_thread
    _iopub_thread._pipe_flag = False
    _iopub_thread.schedule(_iopub_thread._pipe_in.close)
    os.register_at_fork(after_in_child=lambda: vars(sys).update(stdout=sys.__stdout__, stderr=sys.__stderr__))
"""
# IPython imports from the working directory, where an unrelated file may be named `workbench`.
KERNEL_SETUP_CODE = f"{CLOSE_PORT_CODE}sys.path[:] = filter(None, sys.path)\n"
_IMPORT_CODE = f"{KERNEL_SETUP_CODE}import workbench.runs.execute, workbench.core.devices"
_MAX_TMPDIR_BYTES = 80  # a Unix socket's whole path is limited to 103 bytes on macOS, and 107 on Linux


class _KernelSpecManager(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        if kernel_name != CURRENT_ENVIRONMENT_KERNEL:
            return super().get_kernel_spec(kernel_name)
        return KernelSpec(
            argv=[sys.executable, *_LAUNCH_ARGUMENTS],
            language="python",
            display_name=CURRENT_ENVIRONMENT_KERNEL,
        )


def get_kernel_specs() -> dict[str, KernelSpec]:
    """Return the current environment's kernelspec, and then every one that Jupyter can read."""
    specs = _KernelSpecManager(ensure_native_kernel=False)  # which would import IPython
    installed_specs = {
        name: KernelSpec(**entry["spec"]) for name, entry in sorted(specs.get_all_specs().items())
    }
    return {CURRENT_ENVIRONMENT_KERNEL: specs.get_kernel_spec(CURRENT_ENVIRONMENT_KERNEL)} | installed_specs


def get_default_kernel() -> str:
    """Return the first kernel that was registered with a GPU, or else the current environment's."""
    gpu_kernels = (
        name for name, spec in get_kernel_specs().items() if "gpu" in spec.metadata.get("workbench", {})
    )
    return next(gpu_kernels, CURRENT_ENVIRONMENT_KERNEL)


def validate_kernel_name(name: str) -> str:
    """Return `name` in Jupyter's lower-case form. Raise unless it names a Python kernel."""
    if name == CURRENT_ENVIRONMENT_KERNEL:
        return name
    specs, normalized_name = get_kernel_specs(), str(name).lower()
    if normalized_name not in specs:
        raise make_choice_error("kernel", name, specs)
    if specs[normalized_name].language.lower() != "python":
        raise WorkbenchError(
            f"the kernel {name!r} runs {specs[normalized_name].language}; choose a Python kernel"
        )
    return normalized_name


def add_kernel(name: str, python: str | None = None, gpu: int | None = None) -> str:
    """Register a kernelspec for this user, and return its directory."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name):
        raise WorkbenchError(
            f"{name!r} cannot name a kernel; use lower-case letters, digits, '.', '_' and '-'"
        )
    if name in (specs := get_kernel_specs()) and "workbench" not in specs[name].metadata:
        raise WorkbenchError(
            f"there is already a kernel {name!r} that was not added here; choose another name"
        )
    if not (executable := shutil.which(Path(python or sys.executable).expanduser())):
        raise WorkbenchError(f"{python} is not a program; give the path of an environment's python")
    spec = {
        "argv": [
            str(Path(executable).absolute()),
            *_LAUNCH_ARGUMENTS,
        ],  # a resolved link would leave its environment
        "display_name": name,
        "language": "python",
        "env": {} if gpu is None else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(gpu)},
        "metadata": {"workbench": {} if gpu is None else {"gpu": gpu}},
    }
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.json").write_text(json.dumps(spec, indent=1), encoding="utf-8")
        return KernelSpecManager().install_kernel_spec(directory, name, user=True)


def make_socket_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a private temporary directory: in TMPDIR, or in /tmp if TMPDIR is too long for a Unix socket."""
    is_too_long = os.name == "posix" and len(tempfile.gettempdirb()) > _MAX_TMPDIR_BYTES
    return tempfile.TemporaryDirectory(prefix="wb-", dir="/tmp" if is_too_long else None)


def make_kernel_manager(
    name: str, socket_directory: Path, manager_class: type[KernelManager] = KernelManager
) -> Any:
    """Return a manager whose kernel uses Unix sockets in `socket_directory`, where the platform has them."""
    transport_options = (
        {"transport": "ipc", "ip": str(socket_directory / "ipc")} if os.name == "posix" else {}
    )
    connection_path = str(socket_directory / "connection.json")
    return manager_class(
        kernel_name=validate_kernel_name(name),
        kernel_spec_manager=_KernelSpecManager(),
        connection_file=connection_path,
        **transport_options,
    )


class KernelConnection:
    def __init__(self, name: str, manager: KernelManager, log_path: Path) -> None:
        self._name, self._log_path = name, log_path
        self.process = manager.provisioner.process  # type: ignore[union-attr]
        self.client = manager.client()
        self.client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        self.is_detached = False

    def evaluate(
        self,
        code: str,
        expression: str = "None",
        should_stop: Callable[[], bool] = lambda: False,
        timeout: float = START_TIMEOUT_SECONDS,
    ) -> Any:
        """Execute `code` and return the value of `expression`, or None as soon as `should_stop()`."""
        self.client.execute(code, store_history=False, user_expressions={"value": expression})
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            has_exited = self.process.poll() is not None
            if should_stop():
                return None
            if has_exited:
                raise WorkbenchError(
                    f"the kernel {self._name!r} did not start: {read_last_log_line(self._log_path)}"
                )
            with contextlib.suppress(queue.Empty):
                return self._parse_reply(self.client.get_shell_msg(timeout=0.02)["content"])
        raise WorkbenchError(f"the kernel {self._name!r} did not respond in {timeout} s")

    def execute_run(self, run: Run) -> None:
        """Return once the kernel has started `run`, and detach it unless the run was cancelled."""
        run.update_status(process=processes.get_identity(self.process.pid))
        code = f"{_IMPORT_CODE}; workbench.runs.execute.execute_and_exit({str(run.directory)!r})"
        self.evaluate(code, should_stop=lambda: run.has_started() or run.cancel_flag_path.exists())
        self.is_detached = not run.cancel_flag_path.exists()

    def _parse_reply(self, reply: dict[str, Any]) -> Any:
        outcome = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        if outcome["status"] == "ok":
            return ast.literal_eval(outcome["data"]["text/plain"])
        if outcome.get("ename") in ("ModuleNotFoundError", "ImportError"):
            raise WorkbenchError(
                f"the kernel {self._name!r} does not have the workbench installed ({outcome['evalue']}); "
                "install it in that environment"
            )
        raise WorkbenchError(f"the kernel {self._name!r} failed: {outcome.get('evalue')}")


@contextlib.contextmanager
def start_kernel(name: str, **options: Any) -> Iterator[KernelConnection]:
    """Start a kernel, and kill it at the end of the block unless `is_detached` is set."""
    env = {key: value for key, value in os.environ.items() if key != "JPY_PARENT_PID"}
    env["WORKBENCH_HOME"] = str(get_workspace_directory())
    with make_socket_directory() as directory, contextlib.ExitStack() as stack:
        manager, log_path = make_kernel_manager(name, Path(directory)), Path(directory, "log")
        stack.callback(manager.cleanup_resources)
        with log_path.open("ab") as output:
            try:
                manager.start_kernel(stdout=output, stderr=output, env=env, **options)
            except OSError as error:
                raise WorkbenchError(f"the kernel {name!r} did not start: {error}") from None
        kernel = KernelConnection(name, manager, log_path)
        stack.callback(kernel.client.stop_channels)
        try:
            yield kernel
        finally:
            if kernel.is_detached:
                threading.Thread(target=kernel.process.wait, daemon=True).start()  # reap it when it exits
            else:
                run_sync(manager.provisioner.kill)()
                kernel.process.wait()


def probe_kernel(name: str, expression: str = "workbench.core.devices.describe_devices()") -> Any:
    """Start the kernel and return the value of `expression`: by default, a description of its devices."""
    with start_kernel(name) as kernel:
        return kernel.evaluate(_IMPORT_CODE, expression)


def call_in_kernel(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` from a fresh kernel. The arguments and the value must be JSON values."""
    call = f"{function.__module__}.{function.__name__}(*json.loads({json.dumps(arguments)!r}))"
    with start_kernel(name) as kernel:
        kernel.evaluate(f"{KERNEL_SETUP_CODE}import json, {function.__module__}")
        return json.loads(kernel.evaluate(f"value = json.dumps({call})", "value", timeout=math.inf))


def launch_run(run: Run, name: str) -> None:
    """Return once a fresh kernel has started the run. It outlives this process, and exits with the run."""
    try:
        with start_kernel(name, cwd=str(run.working_directory), independent=True) as kernel:
            kernel.execute_run(run)
    except WorkbenchError as error:
        run.append_log(f"Failed: {error}")
        run.update_status(state="failed", error=str(error))
        raise
