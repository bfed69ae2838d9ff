import pytest

from benchmarks import scaling


def _Machine(power=1, recomputed_share=0.2):
    """Costs that grow with a power of the depth, beside 600 MiB that are always there."""

    def Measure(size):
        work = size.batch * size.depth**power
        activations = work * (recomputed_share if size.remat else 1)
        return scaling.Cost(work, (600 + activations) * 2**20)

    return Measure


@pytest.mark.parametrize(
    ("machine", "missed"),
    [
        (_Machine(), []),
        (_Machine(power=1.1), ["10x depth, ms", "10x depth, MiB"]),
        (_Machine(recomputed_share=0.6), ["remat, MiB of activations"]),
    ],
)
def test_the_limits(machine, missed):
    checks = scaling.Checks(scaling.Size(batch=12, depth=2), machine)
    assert [check.name for check in checks if not check.holds] == missed


@pytest.mark.slow
def test_a_measurement_runs_the_command():
    cost = scaling.Measure(scaling.Size(batch=1, depth=1, remat=True), steps=1)
    assert cost.ms > 0
    assert cost.bytes > 2**27
