import numpy as np
import pytest
from samples import make, unaligned

from bpfast import Network
from bpfast.engine import Objective
from bpfast.training.examples import examples_for
from bpfast.training.sweep import evaluate


@pytest.mark.parametrize("name", ["unit_means", "output_weights"])
def test_an_objectives_arrays_may_be_unaligned(name):
    # Under `make sanitize`, this also shows that the engine never gets them so.
    (X, T), net = make("multilabel"), Network((4, 5, 3), random_state=0)
    binding = net.bind(X.dtype)
    examples = examples_for(binding, X, T, "cross_entropy")
    values = np.full({"unit_means": 5, "output_weights": (2, 3)}[name], 0.3)
    objective = Objective("cross_entropy", sparsity_target=0.1, sparsity_weight=1.0)
    without, plain, odd = (
        evaluate(net, binding, examples, objective._replace(**{name: array}))
        for array in (None, values, unaligned(values))
    )
    assert odd == plain != without
