"""A runner whose times are estimates, so that no test depends on a clock."""

from workbench.coach.runner import Runner, Score
from workbench.tuner.estimate import estimate


class Estimator(Runner):
    """It works in this process."""

    def call(self, function, limit=None):
        return function()

    def score(self, subject, kernel):
        if subject.target.is_gpu:
            return super().score(subject, kernel)
        return Score(cycles(subject.sized(kernel), subject.target) / 3e9)

    def attempt(self, subject, kernel, rival):
        if subject.target.is_gpu:
            return super().attempt(subject, kernel, rival)
        return self.score(subject, kernel)

    def ratio(self, subject, old, new):
        return old[1].cost / new[1].cost


def cycles(kernel, target):
    return estimate(kernel, target).cycles
