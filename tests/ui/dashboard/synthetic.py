"""A stand-in for a search, which emits seeded events when a test asks for them."""

import random
from collections import Counter

import workbench as wb
from workbench.tuner import events

COPY = "def copy(A: f32[64], B: f32[64]):\n    for i in range(64):\n        B[i] = A[i]"
CAUSES = ("build", "timeout", "wrong_result")


class SyntheticRun:
    def __init__(self, names=("a",), max_trials=100, **arguments):
        self.names, self.arguments = list(names), {"max_trials": max_trials, **arguments}
        self.events, self.subscribers, self.trials = [], [], []
        self.rng = random.Random(0)
        self.baselines = {name: 10 ** self.rng.uniform(-5, -2) for name in names}
        self.times = {name: [] for name in names}
        self.failures = {name: Counter() for name in names}
        self.counts = Counter()
        self.done = False
        self.emit(events.SearchStarted(0.0, "cpu", self.statuses(), max_trials, None))

    def emit(self, event):
        self.events.append(event)
        for subscriber in self.subscribers:
            subscriber(event)

    def subscribe(self, callback):
        for event in self.events:
            callback(event)
        self.subscribers.append(callback)

    def statuses(self):
        return tuple(
            events.TaskStatus(
                name,
                (),
                1,
                10**6,
                "tuning",
                self.arguments["max_trials"] // len(self.names),
                self.counts[name],
                self.baselines[name] if self.times[name] else None,
                min(self.times[name], default=None),
                dict(self.failures[name]),
                {cause: f"{cause} went wrong in {name}" for cause in self.failures[name]},
            )
            for name in self.names
        )

    def advance(self, count):
        """Emit trials, of the tasks in turn. After a task's first, every seventh fails."""
        for _ in range(count):
            number = len(self.trials) + 1
            name = self.names[(number - 1) % len(self.names)]
            self.counts[name] += 1
            head = (number * 0.1, number, 1, name)
            if not self.times[name]:
                trial = events.Trial(*head, "default", self.baselines[name])
            elif number % 7 == 0:
                cause = CAUSES[number % 3]
                self.failures[name][cause] += 1
                trial = events.Trial(*head, "model", None, cause, f"{cause} went wrong in {name}")
            else:
                score = self.rng.expovariate(2) - 0.6 * number / self.arguments["max_trials"]
                seconds = self.baselines[name] * 2 ** (score + self.rng.gauss(0, 0.1))
                trial = events.Trial(*head, "model", seconds, predicted=score)
            self.times[name] += [trial.seconds] if trial.seconds else []
            self.trials.append(trial)
            self.emit(trial)
        self.emit(events.Progress(len(self.trials) * 0.1, self.statuses()))

    def stop(self, reason="stopped"):
        self.done = True
        count = len(self.trials)
        self.emit(events.SearchFinished(count * 0.1, reason, count, self.statuses()))

    def resume(self, **changed):
        return SyntheticRun(self.names, **{**self.arguments, **changed})

    def schedule_of(self, trial):
        """A schedule that tells which trial it is: its loop is split by that number."""
        sch = wb.Schedule(wb.parse(COPY))
        sch.split("i", [None, trial.number])
        return sch

    def best_schedule(self, task):
        measured = [trial for trial in self.trials if trial.task == task and trial.seconds]
        return self.schedule_of(min(measured, key=lambda trial: trial.seconds))
