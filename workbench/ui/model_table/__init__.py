"""The table of a model's tasks: where the time goes, and a way into the explorer for each task.

`ledger` does the measuring and holds the rows; `widget` is the Jupyter side.
"""

from workbench.ui.model_table.widget import ModelTable

__all__ = ["ModelTable"]
