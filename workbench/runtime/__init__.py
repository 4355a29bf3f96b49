"""Building kernels for a target, checking the arguments of a call, running, and timing."""
