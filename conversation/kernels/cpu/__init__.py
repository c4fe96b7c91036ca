"""The int8 forward pass for CPUs, compiled by numba: one call a step, on a crew of threads."""
