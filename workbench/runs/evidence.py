"""Finalise the evidence gate of a stored pairs result."""

from pathlib import Path

import xarray as xr

from workbench.io.netcdf import write_netcdf
from workbench.pairs import gate, reports
from workbench.runs.rerun import verify_source_content


def finalize_gate(result: xr.Dataset, path: Path) -> xr.Dataset:
    """Hash the sources again, and write the result to `path`, beside its model card and its gate."""
    result = gate.attach_gate(result, gate.evaluate_gate(result, verify_source=verify_source_content))
    reports.write_final(result, path.parent)
    write_netcdf(result, path)
    return result
