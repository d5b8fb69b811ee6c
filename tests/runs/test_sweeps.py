import asyncio
import json
import re
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import xarray as xr
from distributed import Client, Security
from distributed.comm import connect

import workbench as wb
from tests.runs.helpers import get_listening_addresses, has_exited, invoke_command, spawn_command, wait_until
from workbench.core.devices import count_gpus
from workbench.core.results import get_metrics
from workbench.runs.cluster import start_local_cluster, validate_installation
from workbench.runs.sweep_results import get_metric_variables

pytestmark = pytest.mark.usefixtures("no_leaked_processes")
ENDPOINT_VARIABLE = "end <b>a_b<_b>"


def read_call_log():
    """Return the seed, the pid and the identity of the received recording for each started fit."""
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


@pytest.fixture
def scheduler(tmp_path, no_leaked_processes):
    """A cluster started by Dask's commands, whose two workers have their own directory and workspace."""
    (remote_directory := tmp_path / "far").mkdir()
    local_options = [
        "--scheduler-file",
        remote_directory / "file",
        "--host",
        "127.0.0.1",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    start = ["env", f"WORKBENCH_HOME={remote_directory}", "OMP_NUM_THREADS=1", sys.executable, "-m", "dask"]
    worker = ["worker", "--no-nanny", "--nthreads", "1"]
    processes = [
        subprocess.Popen(
            [*start, *role, *local_options, "--no-dashboard"], cwd=remote_directory, stderr=subprocess.DEVNULL
        )
        for role in (["scheduler", "--port", "0"], worker, worker)
    ]
    try:
        with Client(
            scheduler_file=str(remote_directory / "file"), set_as_default=False, timeout=90
        ) as client:
            client.wait_for_workers(2, timeout=90)
            yield client
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_gives_the_same_numbers_and_survives_a_killed_worker(scheduler, tmp_path):
    address, recording = scheduler.scheduler.address, wb.load("resting-fmri").isel(channel=slice(6))
    sweep = wb.sweep("kalman", recording, {"states": [3, 40, 2], "noise": ["full", "diagonal"]}, address)
    expected = get_metrics(wb.run("kalman", recording, states=2, noise="full"))
    point = sweep.sel(states=2, noise="full")
    assert {v.attrs["long_name"]: v.item() for v in get_metric_variables(point)} == pytest.approx(
        expected, rel=1e-9
    )
    assert "more than the 6 channels" in sweep["failure"].sel(states=40)[0].item()
    assert sweep["log_likelihood"].isnull().sum() == 2
    xr.testing.assert_identical(wb.load(wb.save(sweep, "sweep.nc")), sweep)
    assert wb.view("sweep.nc").get_root() is not None
    assert not any(
        scheduler.run(lambda dask_worker: [n for n in dask_worker.plugins if "bench" in n]).values()
    )
    if not count_gpus():
        with pytest.raises(wb.WorkbenchError, match="no worker has a GPU"):
            wb.sweep("toy", grid={"seed": [0]}, scheduler=address, device="cuda")

    killed = []

    def kill_one_worker(_update):
        if not killed and len({pid for _, pid, _ in read_call_log()}) == 2:
            killed.append(read_call_log()[-1][1])
            psutil.Process(killed[0]).kill()

    options = {"pause": 0.1, "call_log": str(tmp_path / "calls"), "progress": kill_one_worker}
    sweep = wb.sweep("toy", None, {"seed": range(6)}, address, **options)
    assert killed
    assert sweep[ENDPOINT_VARIABLE].values.tolist() == [
        wb.run("toy", seed=seed)["path"][0, -1] for seed in range(6)
    ]
    assert len({(pid, data) for _, pid, data in read_call_log()}) == 2  # one copy of the data for each worker


def test_an_interrupted_local_sweep_resumes_and_leaves_no_process_or_journal(workspace):
    arguments = "sweep toy --grid seed=0,1,2,3,4,5,6,7 --pause 0.15 --call-log calls --workers 2".split()  # noqa: SIM905
    process = spawn_command(*arguments)
    wait_until(
        lambda: (
            len(read_call_log()) >= 5 and any(path.read_text() for path in workspace.glob("sweeps/*.jsonl"))
        )
    )
    workers = process.children(recursive=True)
    assert len(workers) == 2
    assert get_listening_addresses(process, *workers) == {"127.0.0.1"}
    process.send_signal(signal.SIGKILL)
    process.communicate()
    wait_until(lambda: all(map(has_exited, workers)))
    (journal,) = workspace.glob("sweeps/*.jsonl")
    finished = {json.loads(line)[0] for line in journal.read_text().split("\n")[1:]}

    Path("calls").unlink()
    invoke_command(*arguments)
    assert sorted(seed for seed, _, _ in read_call_log()) == sorted(set(range(8)) - finished)
    assert wb.load("sweep.nc")[ENDPOINT_VARIABLE].values.tolist() == [
        wb.run("toy", seed=s)["path"][0, -1] for s in range(8)
    ]
    assert not re.search(r"<b>a/b</b>|<script src=", Path("sweep.html").read_text())
    assert not journal.exists()


def request_identity(address, connection_arguments, timeout_seconds=0.5):
    """Return a Dask node's reply to the simplest request."""

    async def request():
        comm = await connect(address, timeout=timeout_seconds, **connection_arguments)
        try:
            await comm.write({"op": "identity"})
            return await comm.read()
        finally:
            comm.abort()

    with ThreadPoolExecutor(1) as pool:  # Playwright may have this thread's event loop
        return pool.submit(asyncio.run, request()).result()


def get_listening_ports(*processes):
    sockets = (socket for process in processes for socket in process.net_connections("inet"))
    return {socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN}


def test_the_local_cluster_refuses_a_client_without_credentials_and_has_no_http_port():
    parent = psutil.Process()
    existing_ports, existing_children = get_listening_ports(parent), set(parent.children())
    with start_local_cluster(["cpu"]) as (client, _):
        client.wait_for_workers(1, timeout=90)
        (worker,) = set(parent.children()) - existing_children
        addresses = [client.scheduler.address, *client.nthreads()]
        expected_ports = {int(address.rsplit(":", 1)[1]) for address in addresses}
        assert get_listening_ports(parent, worker) - existing_ports == expected_ports

        # These clients accept the cluster's certificate, so that only the server can refuse.
        without_certificate = ssl.create_default_context(cadata=client.security.tls_ca_file)
        without_certificate.check_hostname = False
        other_certificate = Security.temporary().get_connection_args("client")["ssl_context"]
        other_certificate.verify_mode = ssl.CERT_NONE
        for address in addresses:
            assert request_identity(address, client.security.get_connection_args("client"), 60)["id"]
            with pytest.raises(OSError):
                request_identity(address.replace("tls:", "tcp:"), {})
            for context in (without_certificate, other_certificate):
                with pytest.raises(OSError):
                    request_identity(address, {"ssl_context": context})


def test_a_cluster_without_the_workbench_is_reported_in_one_sentence():
    code = (
        "import sys; sys.modules['workbench'] = None; from distributed import LocalCluster; "
        "cluster = LocalCluster(1, processes=False, protocol='tcp', host='127.0.0.1', "
        "dashboard_address='127.0.0.1:0'); print(cluster.scheduler_address, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as cluster:
        try:
            address = cluster.stdout.readline().strip()
            output = invoke_command(
                "sweep", "toy", "--grid", "seed=1,2", "--scheduler", address, succeeds=False
            )
            with (
                Client(address, set_as_default=False) as client,
                pytest.raises(wb.WorkbenchError, match="a worker cannot import the workbench"),
            ):
                validate_installation(client.run, "a worker")
        finally:
            cluster.kill()
    assert re.fullmatch(r"Error: the cluster's scheduler cannot import the workbench .*install.*\n", output)


def test_tuples_are_swept_and_points_that_fail_or_crash_are_recorded():
    grid = ["--grid", "scales=1,1/2,2", "--grid", "fault=none,bug"]
    output = invoke_command(
        "sweep", "toy", *grid, "--workers", 1, "--call-log", "sweep.nc"
    )  # it takes the default name
    assert "scales=2,2 fault=bug failed: ZeroDivisionError" in output
    sweep = wb.load("sweep-2.nc")
    assert sweep["scales"].values.tolist() == ["1,1", "2,2"]
    assert (
        sweep[ENDPOINT_VARIABLE].sel(fault="none", scales="2,2")
        == wb.run("toy", scales=(2, 2))["path"][0, -1]
    )
    assert "this is a sweep" in invoke_command("rerun", "sweep-2.nc", succeeds=False)

    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        sweep = wb.sweep("toy", grid={"fault": ["crash", "none", "refuse"]}, workers=1)
    assert "worker died" in sweep["failure"][0].item()
    assert np.isfinite(sweep[ENDPOINT_VARIABLE].values).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--grid seed", "needs a setting and its values"),
        ("--grid sead=1,2", "did you mean 'seed'"),
        ("--grid steps=1,x", "steps='x' must be a whole number"),
        ("--grid seed=1,2 --seed 3", "cannot also be in the grid"),
        ("--grid seed=1,2 steps=3,4", "write --grid steps=3,4"),
        ("--grid bin-width=1,2", "how the recording is read"),
        ("--grid seed=1 --workers 2 --scheduler elsewhere", "leave out either"),
        ("--grid seed=1 --out nowhere/sweep.nc", "does not exist"),
    ],
)
def test_invalid_arguments_are_rejected_before_a_cluster_starts(arguments, message):
    assert message in invoke_command("sweep", "toy", *arguments.split(), succeeds=False)


def test_an_oversized_grid_is_rejected():
    with pytest.raises(wb.WorkbenchError, match="limit of 100,000"):
        wb.sweep("toy", grid={"seed": range(1000), "steps": range(1, 1000)})


@pytest.mark.skipif(not count_gpus(), reason="needs a GPU")
def test_each_gpu_has_one_worker():
    sweep = wb.sweep("toy", grid={"seed": range(4)}, call_log="calls")
    assert sweep.attrs["device"] == "cuda:0"
    assert len({pid for _, pid, _ in read_call_log()}) <= count_gpus()
