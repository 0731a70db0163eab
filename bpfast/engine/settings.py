"""What the engine is told: a model's graph, a workspace's plan, the objective and the update."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]


class Parameter(NamedTuple):
    """A trainable array. `decay_factor` multiplies both the L2 and the decoupled decay."""

    name: str
    shape: tuple[int, ...]
    rate_factor: float = 1.0
    decay_factor: float = 0.0
    hidden_matrix: bool = False  # the rule "muon" orthogonalises these, and is AdamW for the rest


class Operation(NamedTuple):
    """One step of a model. Buffer 0 is X, and operation i writes buffer i + 1.

    ==========  ===============  ====================================================
    kind        parameters       output
    ==========  ===============  ====================================================
    dense       weights, biases  x @ weights + biases
    norm        gains, shifts    gains * (x - mean) / sqrt(variance + 1e-5) + shifts
    periodic    see below        x, and beside it the embedding of its first columns
    scale       scales           scales * x
    lookup      weights, scales  x + (scales * levels) @ weights
    activation                   function(x)
    dropout                      x * mask / (1 - Objective.dropout)
    noise                        x + Objective.noise * a standard normal draw
    add                          the sum of its two inputs
    sparsity                     x, whose column means enter the loss
    ==========  ===============  ====================================================

    Each operation reads the buffer before its own. The other input of an "add" is an earlier
    buffer, which a dense operation reads too.

    "periodic" has frequencies and phases of shape (c, F), and maps of shape (V, c, F). It adds V
    groups of c columns. Column j of group v is the sum over the F features of
    maps[v, j] * cos 2π(frequencies[j] * x[j] + phases[j]). No parameter may come before it.

    The levels of a "lookup" are X's last columns, one for each row of its weights, and should be
    mostly zeros. Buffer 0 is then the other columns.
    """

    kind: str
    inputs: tuple[int, ...]
    parameters: tuple[int, ...] = ()  # places in Graph.parameters
    function: str = ""


class Graph(NamedTuple):
    """A model with `inputs` columns. Its last operation is an activation."""

    inputs: int
    operations: tuple[Operation, ...]
    parameters: tuple[Parameter, ...]


class Plan(NamedTuple):
    """Everything that decides a training workspace's layout."""

    graph: Graph
    # How far a step goes: "loss", "signals", "gradient", "backward" (both of those) or "update".
    goal: str
    rule: str = ""  # the solver, for "update"
    batch_size: int = 1
    threads: int = 1
    sparse: bool = False
    stored: int = 0  # the most values in a block of sparse rows
    clips: bool = False  # whether Update.clip_norm may be set
    averages: bool = False  # whether a running mean of the weights is kept
    rounds: bool = True  # whether bfloat16 kernels round the layers' products. Muon's always are


class Objective(NamedTuple):
    """A batch's loss. With m = mean_weight, and n its rows under "mean" and 1 under "sum":

    (Σ weight·E + alpha/2 · Σ w²) / (n·m) + weight_decay/2 · Σ w²
        + sparsity_weight · Σ KL(sparsity_target ‖ mean of a column of the sparsity operation)

    Each parameter's Σ w² is times its `decay_factor`.
    """

    loss: str = "squared_error"
    loss_shape: float = 0.0  # Huber's delta, or the quantile
    reduction: str = "mean"
    mean_weight: float = 1.0
    weight_decay: float = 0.0
    alpha: float = 0.0
    sparsity_target: float = 0.0
    sparsity_weight: float = 0.0
    unit_means: Array | None = None  # the column means, where they come from more rows than these
    dropout: float = 0.0
    dropout_seed: int = 0  # also seeds the noise
    # These two change the loss that is reported, and not the gradient.
    clipped: bool = False  # probabilities stay a machine epsilon from 0 and 1
    error_factor: float = 1.0  # multiplies E
    # Under a sigmoid's cross-entropy, rows 0 and 1 weigh each output's negative and positive term.
    output_weights: Array | None = None
    label_smoothing: float = 0.0  # the share of each target that is spread over all classes
    noise: float = 0.0  # the standard deviation of the noise operation


class Update(NamedTuple):
    """The solver's settings.

    With t = steps - first_step, w = warmup_steps and T = cosine_steps, the rate is times
    min(1, (t + 1) / w) while t < w. After that, if T > 0, it is times
    (1 + cos(π · min(1, (t - w) / (T - w)))) / 2.
    """

    learning_rate: float = 0.0
    momentum: float = 0.0  # Adam: beta_1
    beta_2: float = 0.999
    epsilon: float = 1e-8
    decoupled_decay: float = 0.0  # Adam: each step takes this, times the rate, off every weight
    clip_norm: float = 0.0  # the longest gradient, over all parameters, or 0 for any
    average: float = 0.0  # the decay of the running mean
    first_step: float = 0
    warmup_steps: float = 0
    cosine_steps: float = 0
    muon_momentum: float = 0.95
    muon_steps: int = 5  # of the Newton-Schulz iteration
