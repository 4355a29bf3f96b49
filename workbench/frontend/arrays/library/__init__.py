"""numpy's functions, written with the `builder` package. Importing them fills the table."""

from workbench.frontend.arrays.library import arranging, making, products, reducing, ufuncs

__all__ = ["arranging", "making", "products", "reducing", "ufuncs"]
