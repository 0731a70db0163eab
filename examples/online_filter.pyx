# cython: language_level=3, boundscheck=False
"""Predicts each row of a stream, then learns from it, with no Python in the loop."""

cimport bpfast


def follow(handle, const double[:, ::1] x, const double[:, ::1] t, double[:, ::1] forecasts):
    cdef const bpfast.Model* model = bpfast.model_of(handle)
    cdef bpfast.Status status = bpfast.OK
    cdef Py_ssize_t row
    if (x.shape[1] != model.inputs or not t.shape[1] == forecasts.shape[1] == model.outputs
            or not x.shape[0] == t.shape[0] == forecasts.shape[0]):
        raise ValueError("The arrays do not fit the network.")
    with nogil:
        for row in range(x.shape[0]):
            status = bpfast.predict(model, &x[row, 0], 1, &forecasts[row, 0])
            if status == bpfast.OK:
                status = bpfast.train_step(model, &x[row, 0], &t[row, 0], 1, NULL)
            if status != bpfast.OK:
                break
    return status
