import numpy as np
import pytest
from plans import PAGES, soiled_executor

from tunefork.ops import nodes
from tunefork.ops.batch import ADJUSTMENT, Draw, Segment
from tunefork.ops.plan import Plan
from tunefork.ops.reference import distribution

ADJUSTMENTS = np.array([(0, 1.0, 4.0), (130, 1.5, -0.5), (299, 0.5, 1.0)], ADJUSTMENT)


def draws(logits, draw, team, steps=1):
    """256 draws a step, each at another position."""
    executor = soiled_executor(Plan({"token": nodes.Sample(nodes.Select(nodes.Input("x", len(logits))))}), team)
    executor.feed("x", np.tile(np.float32(logits), (256, 1)))
    tokens = []
    for step in range(steps):
        executor.run([Segment([0] * 256, 256 * step, PAGES, 256, draw)])
        tokens += executor.output("token")[:, 0].tolist()
    return np.array(tokens)


@pytest.mark.parametrize(
    "draw",
    [
        Draw(1.0),
        Draw(0.4, seed=1),
        Draw(2.0, top_k=1),
        Draw(2.0, top_k=12),
        Draw(1.0, top_k=299),
        Draw(1.0, top_k=10**9),
        Draw(1.0, top_p=0.6),
        Draw(1.0, top_p=0.0),
        Draw(1.0, min_p=0.2),
        Draw(1.0, min_p=1.0),
        Draw(1.5, top_k=40, top_p=0.7, min_p=0.05),
        Draw(1.5, top_k=100, top_p=0.9, min_p=0.3),
        Draw(1.0, top_k=20, adjustments=ADJUSTMENTS),
        Draw(0.0, adjustments=ADJUSTMENTS),
        Draw(1.0, top_p=0.9, adjustments=ADJUSTMENTS, allowed=np.packbits(np.arange(300) % 7 == 4, bitorder="little")),
        Draw(1.0, top_k=50, allowed=np.uint8([0, 0b1010])),  # fewer than k, and a mask that ends early
    ],
    ids=lambda draw: f"{draw.temperature}-{draw.top_k}-{draw.top_p}-{draw.min_p}-{len(draw.adjustments)}",
)
def test_draws_follow_the_reference_distribution(draw, team):
    logits = np.random.default_rng(0).normal(0, 1.5, 300).astype(np.float32)
    logits[[0, 130, 299]] = 2, 4, 2
    tokens = draws(logits, draw, team, steps=100)
    expected, counts = len(tokens) * distribution(logits, draw), np.bincount(tokens, minlength=300)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 2).all()


def test_the_reference_distribution_on_a_worked_example():
    logits = np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    assert np.allclose(distribution(logits, Draw(1.0, top_k=3, top_p=0.75)), [0, 4 / 7, 0, 3 / 7])
    assert np.allclose(distribution(logits, Draw(0.5, min_p=0.2)), np.array([0, 16, 4, 9]) / 29)


@pytest.mark.parametrize("size", [1, 7, 128, 129, 250_003])
def test_greedy_takes_the_first_of_the_largest(size, team):
    logits = -np.random.default_rng(size).random(size, np.float32) - 5
    logits[[size // 2, size - 1]] = -1
    assert set(draws(logits, Draw(), team)) == {size // 2}
    assert set(draws(logits, Draw(1.0, top_k=min(2, size)), team)) == {size // 2, size - 1}


def test_a_draw_depends_on_its_seed_and_position(team):
    first, again, other = (draws(np.zeros(1000), Draw(1.0, seed=seed), team) for seed in (5, 5, 6))
    assert np.array_equal(first, again)
    assert len(set(first)) > 200
    assert (first == other).mean() < 0.05
    assert (first[1:] == other[:-1]).mean() < 0.05


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", [0, 200, 299])
def test_broken_logits_are_reported(broken, where, team):
    logits = np.zeros(300)
    logits[where] = broken
    assert set(draws(logits, Draw(1.0), team)) == {-1}
