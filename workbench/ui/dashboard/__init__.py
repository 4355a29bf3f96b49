"""The tuning dashboard: live plots of a search's events.

`tally` adds the events up, `widget` sends that to the page, where assets/ draws it with plotly,
and `picture` and `saved` leave a static copy for when the notebook is opened with no kernel.
"""

from workbench.ui.dashboard.widget import Dashboard

__all__ = ["Dashboard"]
