"""What the lessons use: a stopwatch, a bar chart of times, and exercises that check themselves.

`require` has the structures that an exercise can ask for. `lessons` and `grading` serve lecturers.
"""

from workbench.ui.course import require
from workbench.ui.course.exercise import Exercise
from workbench.ui.course.timing import Comparison, compare, time_of
from workbench.ui.course.verdict import Verdict

__all__ = ["Comparison", "Exercise", "Verdict", "compare", "require", "time_of"]
