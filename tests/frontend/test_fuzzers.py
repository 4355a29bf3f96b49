import pytest

from tests.frontend.fuzzers import FUZZERS


@pytest.mark.parametrize("fuzzer", FUZZERS)
def test_the_fuzzer_finds_nothing(fuzzer):
    for seed in range(250):
        fuzzer(seed)
