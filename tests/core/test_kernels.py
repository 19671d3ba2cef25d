import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rachel.core.chance import advance_enumeration
from rachel.games import Chance
from rachel.rl.kernels.hashing import create_row_index, ensure_capacity, index_rows


@given(st.lists(st.tuples(*[st.sampled_from([0.0, -0.0, 1.0, 2.5, -1e30])] * 3), min_size=1, max_size=80))
def test_the_row_index_numbers_rows_as_a_dict_does(rows):
    index, known = create_row_index(3, np.float32, 1), {}
    for row in rows:
        index, number = ensure_capacity(index, 1), np.zeros(1, np.int32)
        index_rows(index, np.array([row], np.float32), number, True)
        assert number[0] == known.setdefault(row, len(known))


DRAWS = [
    (lambda chance: chance.integer(6), stats.randint(0, 6)),
    (lambda chance: int(chance.flip(0.2)), stats.bernoulli(0.2)),
    (lambda chance: chance.choice([1, 0, 3]), stats.rv_discrete(values=([0, 2], [0.25, 0.75]))),
    (lambda chance: chance.poisson(5), stats.poisson(5)),
    (lambda chance: chance.poisson(900), stats.poisson(900)),
    (lambda chance: sum(chance.integer(2) for _ in range(4)), stats.binom(4, 0.5)),
]


@pytest.mark.parametrize(("draw", "distribution"), DRAWS)
def test_listing_every_outcome_gives_the_exact_probabilities(draw, distribution):
    chance, path_probability, more = Chance(enumerating=True), np.zeros(2000), True
    while more:
        chance.path_probability[0] = 1
        outcome = draw(chance)
        path_probability[outcome] += chance.path_probability[0]
        more = advance_enumeration(chance.chance_state)
    np.testing.assert_allclose(path_probability, distribution.pmf(np.arange(2000)), atol=1e-12)


@pytest.mark.parametrize(
    ("draw", "distribution"), [*DRAWS, (Chance.uniform, stats.uniform()), (Chance.normal, stats.norm())]
)
def test_random_draws_follow_their_distribution(draw, distribution):
    chance = Chance(7)
    drawn = np.array([draw(chance) for _ in range(5000)])
    for point in distribution.ppf([0.1, 0.5, 0.9]):
        assert np.mean(drawn <= point) == pytest.approx(distribution.cdf(point), abs=0.025)
