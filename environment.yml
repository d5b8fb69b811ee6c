name: neuro-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pytorch-cpu>=2.6
  - numpy>=2
  - scipy
  - numba
  - pandas
  - xarray
  - jupyterlab
  - papermill
  - pip
  # The rest comes from pyproject.toml, which has the whole list and its bounds. That includes Panel,
  # which must be newer than conda-forge's 1.9.4.
  - pip:
      - .[formats]
