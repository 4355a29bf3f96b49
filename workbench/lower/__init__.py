"""Block IR to a small low-level IR: flat addresses, vector stores, masks and allocations.

`pipeline.lower` runs the passes: `storage`, `flatten`, `specialise`, then `registers`.
"""
