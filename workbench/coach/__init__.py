"""The coach: where a schedule's time goes, why, what to try next, and what its steps are worth.

`profiling` has the `sampler` count program counters in the `assembly`, and `diagnosis` names one
of the `faults`, with the help of the simulator in `caches`. `suggestions` measures `drafts`: the
`moves` and `gpu_moves`, and the next stretch of one of the `routes` to a default schedule.
`explaining` measures a schedule without each of its `themes`, which `wording` puts in words.
Whatever runs a kernel of the `subject` goes through the `runner`.
"""
