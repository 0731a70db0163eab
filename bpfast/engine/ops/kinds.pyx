# Each kind of operation's passes, and the patches that they take.
#
# Needs: ops/node, ops/dense, ops/activation, ops/norm, ops/periodic, ops/scale, ops/lookup,
#     ops/add, ops/noise, ops/sparsity


cdef struct Kind:
    Pass forward
    Pass backward
    Split split


cdef Kind kind_of(str name, str function) except *:
    if name == "dense":
        return Kind(dense_forward, dense_backward, BY_UNITS)
    if name == "activation" and function == "softmax":
        return Kind(softmax_forward, NULL, BY_ROWS)
    if name == "activation":
        return Kind(activation_forward, activation_backward, BY_ELEMENTS)
    if name == "norm":
        return Kind(norm_forward, norm_backward, BY_ROWS)
    if name == "periodic":
        return Kind(periodic_forward, periodic_backward, BY_ROWS)
    if name == "scale":
        return Kind(scale_forward, scale_backward, BY_ROWS)
    if name == "lookup":
        return Kind(lookup_forward, lookup_backward, BY_ROWS)
    if name == "add":
        return Kind(add_forward, NULL, BY_ELEMENTS)
    if name == "noise":
        return Kind(noise_forward, NULL, BY_ELEMENTS)
    if name == "sparsity":
        return Kind(NULL, sparsity_backward, BY_ELEMENTS)
    raise ValueError(f"The operation {name!r} has no kernels.")
