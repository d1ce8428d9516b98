"""The correction for leverage, where the clusters' information is only roughly known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from irlnx.estimation.clusters import clustered
from irlnx.likelihood.curvature import Pieces
from irlnx.likelihood.units import Clusters


@pytest.mark.parametrize("seed", range(3))
def test_information_that_is_overstated_in_one_direction_leaves_the_errors_near_the_sandwich(seed):
    rng, count = np.random.default_rng(seed), 30
    scores = rng.normal(size=(3, count)) / np.sqrt(count)
    scores -= scores.mean(1, keepdims=True)
    vectors = rng.normal(size=(3, count)) / np.sqrt(count) * [[300], [1], [1]]
    each = np.arange(count)
    clusters = Clusters(counts=sparse.eye_array(count, format="csr"), weights=np.ones(count))
    found = clustered(
        np.eye(3), scores, clusters, pieces=Pieces(vectors, np.ones(count), each, each)
    )
    assert_allclose(np.sqrt(np.diag(found.covariance)), np.linalg.norm(scores, axis=1), rtol=0.25)
