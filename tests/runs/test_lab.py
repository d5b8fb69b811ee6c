import contextlib
import json
import secrets
import socket

import requests
import websocket

from tests.runs.helpers import get_listening_addresses, spawn_command, wait_until


def execute_in_kernel(url, headers, code):
    """Return the first text that `code` prints."""
    connection = websocket.create_connection(url.replace("http", "ws") + "/channels", 90, header=headers)
    header = {
        "msg_id": secrets.token_hex(8),
        "msg_type": "execute_request",
        "session": "test",
        "version": "5.3",
    }
    content = {"code": code, "silent": False}
    request = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content}
    with contextlib.closing(connection):
        connection.send(json.dumps(request))
        while (message := json.loads(connection.recv()))["content"].get("name") != "stdout":
            pass
    return message["content"]["text"]


def test_a_lab_kernel_opens_no_tcp_port_before_or_after_a_restart(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, token = server.getsockname()[1], secrets.token_hex(8)
    options = "--no-browser", "--allow-root", f"--port={port}", f"--IdentityProvider.token={token}"
    url, headers = f"http://127.0.0.1:{port}/api/kernels", {"Authorization": f"token {token}"}
    with spawn_command("lab", "--directory", tmp_path, *options) as lab:
        try:
            wait_until(lambda: get_listening_addresses(lab))
            url += "/" + requests.post(url, headers=headers, timeout=90).json()["id"]
            assert execute_in_kernel(url, headers, "print(6 * 7, end='')") == "42"
            assert not get_listening_addresses(*lab.children())
            requests.post(f"{url}/restart", headers=headers, timeout=90).raise_for_status()
            assert execute_in_kernel(url, headers, "print(6 * 8, end='')") == "48"
            assert not get_listening_addresses(*lab.children())
        finally:
            lab.terminate()
            print(lab.stdout.read())
