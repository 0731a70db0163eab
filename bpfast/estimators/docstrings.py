"""The parts of their docstrings that each classifier and its regressor share."""

from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

_PARTS = {
    "parameters": """
hidden_layer_sizes : int or sequence of int, default=(100,)
    The units in each hidden layer. It may be empty.
activation : str, default="relu"
    "identity", "logistic", "tanh", "relu", "leaky_relu", "elu", "selu", "softplus", "gelu" or
    "silu".
solver : {"adam", "adamw", "muon", "sgd", "lbfgs", "bfgs"}, default="adam"
    The last two use all rows for every step, and suit small sets. On targets with no noise, "bfgs"
    reaches five digits or more with alpha=0 and a max_iter in the thousands.
alpha : float, default=0.0001
    Adds alpha / 2 · Σ w², divided by the batch's rows, to the loss.
batch_size : int or "auto", default="auto"
    Rows for each update. "auto" is 200, or all of them if there are fewer.
learning_rate : {"constant", "invscaling", "adaptive", "cosine"}, default="constant"
    "cosine" takes the rate down to 0 over the steps of `max_iter` epochs. The other two are SGD's:
    "invscaling" divides the rate by (`t_` + 1) ** `power_t`, and "adaptive" divides it by 5 each
    time that training stalls.
learning_rate_init : float, default=0.001
power_t : float, default=0.5
max_iter : int, default=200
    The most epochs, or iterations of L-BFGS or BFGS.
shuffle : bool, default=True
    Whether each epoch takes the rows in a new order.
random_state : int or numpy.random.RandomState, optional
    Seeds the starting weights, the validation split, the shuffles and dropout.
tol : float, default=1e-4
    The least gain in loss or score that counts as progress. L-BFGS stops when no element of
    the gradient is larger, and BFGS when 30 iterations gain no more than this share of the loss.
verbose : bool, default=False
    Whether to print each iteration's loss.
warm_start : bool, default=False
    Whether `fit` goes on from the last call's weights and solver state.
momentum : float, default=0.9
nesterovs_momentum : bool, default=True
    For SGD.
early_stopping : bool, default=False
    Whether to stop on the score of held-out rows, and keep the weights that scored best.
validation_fraction : float, default=0.1
    The share of rows to hold out.
beta_1, beta_2, epsilon : float, default=0.9, 0.999, 1e-8
    For Adam, AdamW and Muon.
n_iter_no_change : int or inf, default=10
    Training stalls after more than this many epochs without progress.
max_fun : int, default=15000
    L-BFGS and BFGS stop once they have evaluated the loss more often than this.
""",
    "additions": """
scoring : str or callable, optional
    What early stopping measures: accuracy or R² by default, minus the loss for "loss", or a
    scikit-learn scorer, by name or as ``scorer(estimator, X, y)``.
dropout : float, default=0.0
    The share of hidden units dropped in training.
max_time : float, optional
    Seconds after which `fit` stops with the model that it has.
precision : {"auto", "float64", "float32", "bfloat16"}, default="auto"
    "auto" is float32 for float32 input under SGD and Adam, and otherwise float64. "bfloat16" is
    float32, with the large products of SGD and Adam in bfloat16 where the processor has it. The
    precision is fixed at the first fit.
n_threads : int, optional
    The most threads to use. The result does not depend on it.
layer_norm, residual : bool, default=False
    As for `Network`.
weight_decay, warmup, clip_norm, average
    As for `Network.train`. `weight_decay` is AdamW's, and comes on top of `alpha`.
""",
    "attributes": """
coefs_, intercepts_ : list of ndarray
    Each layer's weights, of shape (fan_in, fan_out), and biases. They may be assigned.
network_ : Network
    The fitted network, which holds those arrays.
loss_ : float
    The last iteration's loss.
loss_curve_ : list of float
    Every iteration's loss, over all calls.
best_loss_ : float or None
    The lowest loss. None under early stopping.
validation_scores_ : list of float or None
best_validation_score_ : float or None
    Under early stopping, every iteration's score, and the best of the last fit.
n_iter_ : int
    The iterations of the last call.
t_ : int
    The rows that SGD or Adam has trained on, over all calls.
n_layers_, n_outputs_, n_features_in_ : int
out_activation_ : str
feature_names_in_ : ndarray of str
    Where X had column names.
""",
    "tabular parameters": """
n_members : int, default=8
    The networks that are trained, side by side. From 4 on, three strengths of regularisation race.
hidden_layer_sizes : int or sequence of int, default=(128, 128, 128)
effort : float, default=1.0
    Multiplies the number of training steps.
max_time : float, optional
    Seconds for the whole fit, in which it trains fewer members and takes fewer steps. The table is
    always read, and the first members always take a few steps.
categorical_features : sequence of names, int or bool, optional
    Columns of codes, which would otherwise be taken as numbers: by name, by place, or as a mask.
    Where a column has one of the integers as its name, all are names.
""",
    "tabular rest": """
verbose : bool, default=False
    Whether to print how each column is read, and show a progress bar with the loss.
precision : {"auto", "float32", "float64", "bfloat16"}, default="auto"
    "auto" is float32.
n_threads : int, optional
    The most threads to use. The result does not depend on it.
random_state : int or numpy.random.RandomState, optional

Attributes
----------
column_kinds_ : dict
    How each column is read: "number", "time", "category", "text" or "ignored".
networks_ : list of Network
    The members that count, which take the encoded table.
feature_importances_ : ndarray of shape (n_features_in_,)
    Each column's share of the loss that held-out rows gain when a column is shuffled.
loss_curve_ : list of float
    The loss in each of each member's rounds.
n_features_in_ : int
feature_names_in_ : ndarray of str
    Where X had column names, all strings. Columns with names of any type are found by name.
""",
}


def fill(estimator: _Class) -> _Class:
    """Replace each ``{part}`` line of a class's docstring."""
    lines = []
    for line in (estimator.__doc__ or "").splitlines():
        indent, _, rest = line.partition("{")
        part = _PARTS.get(rest.rstrip("}"))
        lines += [line] if part is None else [indent + text for text in part.strip().splitlines()]
    estimator.__doc__ = "\n".join(lines)
    return estimator
