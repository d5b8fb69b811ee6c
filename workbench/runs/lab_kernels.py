"""The kernels of `workbench lab`. Any local user can read a kernel's output from Jupyter's TCP ports."""

import os
import tempfile
from pathlib import Path
from typing import Any

from jupyter_server.services.kernels.kernelmanager import ServerKernelManager

from workbench.runs.kernels import CLOSE_PORT_CODE, make_socket_directory


class PrivateKernelManager(ServerKernelManager):
    """Runs ipykernel on Unix sockets in a private directory. Other kernels may support only TCP."""

    _socket_directory: tempfile.TemporaryDirectory[str] | None = None

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        self.kernel_name = options.get("kernel_name") or self.kernel_name
        if os.name == "posix" and self.kernel_spec and "ipykernel_launcher" in self.kernel_spec.argv:
            self._socket_directory = make_socket_directory()  # removed when the manager is collected
            self.transport, self.ip = "ipc", str(Path(self._socket_directory.name, "ipc"))
            self.cache_ports = False
            options["extra_arguments"] = [f"--IPKernelApp.code_to_run={CLOSE_PORT_CODE}"]
        await super().start_kernel(**options)
