"""`Schedule`, `Trace`, and the primitives: one file for each family, under `primitives`."""
