"""Running studies: in process, as stored runs, in kernels, as sweeps and as reports."""
