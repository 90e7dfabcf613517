"""Networks that the pruning tests share."""

import copy

import pytest

from tests.support.factories import make_model


@pytest.fixture(scope="module")
def base_network():
    return make_model()


@pytest.fixture(scope="module")
def mixed_norm_network():
    """A backbone with BatchNorm and concatenations, under a pyramid and a head with neither."""
    return make_model(model="flf-rcnn", backbone="elan-tiny", width=32, proposals=16)


@pytest.fixture
def network(base_network):
    return copy.deepcopy(base_network)
