"""Run the state machine of tests/proof for long: python benchmarks/proof.py --steps 100000"""

import argparse
import faulthandler
import itertools
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.proof.machine import Tally, kind_of, run_machine  # noqa: E402


class Survey(Tally):
    """Goes on after a fault, and prints the first few of each kind."""

    round_trips = 0.25

    def __init__(self, shown):
        super().__init__()
        self.faults, self.shown = Counter(), shown

    def report(self, reproducer, error):
        self.faults[kind_of(error)] += 1
        if self.faults[kind_of(error)] <= self.shown:
            print(f"\n{reproducer()}\n", flush=True)

    def __str__(self):
        return (
            f"{self.accepted.total():,} steps accepted and checked, {self.refused.total():,} "
            f"refused, {len(self.kernels):,} kernels, {self.builds:,} builds, "
            f"{self.faults.total()} faults, {time.process_time():.0f} CPU seconds"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="accepted steps to reach")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first batch")
    parser.add_argument("--shown", type=int, default=2, help="reproducers for each kind of fault")
    options = parser.parse_args()
    faulthandler.enable()
    survey, end = Survey(options.shown), time.monotonic() + options.seconds
    for number in itertools.count(options.seed):
        run_machine(survey, number, kernels=25)
        print(f"seed {number}: {survey}", flush=True)
        if survey.accepted.total() >= options.steps or time.monotonic() > end:
            break
    print(f"\n{'primitive':28}{'accepted':>10}{'refused':>10}")
    for name in sorted({*survey.accepted, *survey.refused}):
        print(f"{name:28}{survey.accepted[name]:10,}{survey.refused[name]:10,}")
    for kind, count in survey.faults.most_common():
        print(f"{count:6} × {kind}")
    return 1 if survey.faults else 0


if __name__ == "__main__":
    sys.exit(main())
