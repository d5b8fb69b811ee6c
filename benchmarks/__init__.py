"""Timings beside the peers. Each public module has `run(options)`, which prints Markdown tables."""
