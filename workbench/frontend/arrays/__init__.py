"""Functions as numpy and numba users write them, read into ordinary kernels.

The parser goes on from that of the kernel language, in layers: `storage` decides what gets a
buffer, `shapes` makes lengths agree, `indexing` takes views, `expressions` and `assignments` read
those, `branches` and `loops` the statements, and `reading` a whole function. `table` lists
numpy's functions, which `library` writes with the `builder` package.
"""
