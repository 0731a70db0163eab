# Muon's matrices on several threads.
#
# The matrices' work is laid end to end and cut into equal lengths, so that a thread has whole
# matrices where it can. All of them go through each product together, between barriers.
#
# Needs: platform/sizes, matmul/layout, matmul/orthogonal, solvers, schedule/passes

from libc.math cimport sqrt

from bpfast.engine.platform.simd cimport real
from bpfast.engine.platform.team cimport Member

# PyTorch's least divisor of a direction.
cdef double LEAST_NORM = 1e-7


cdef enum Stage:
    START, MAKE_K, MAKE_H, MAKE_Y, MAKE_LAST_Y


cdef inline double orthogonal_work(const Orthogonal* o) noexcept nogil:
    return <double>o.width * o.width * (3 * o.height + o.width)


cdef void run_bands(const Parameter* p, Stage stage, double begin, double end,
                    real* room) noexcept nogil:
    # The bands whose middle lies between these two fractions of the stage's work.
    cdef const Orthogonal* o = &p.orthogonal
    cdef bint triangular = (stage == MAKE_K) | (stage == MAKE_H)
    cdef Py_ssize_t first, height = o.width if triangular else o.height
    cdef double middle, norm = 0
    cdef Span rows
    if stage == START:
        norm = max(sqrt(sum_chunks(p, p.direction_squares)), LEAST_NORM)
    for first from 0 <= first < height by ORTHOGONAL_BAND:
        rows = Span(first, min(first + ORTHOGONAL_BAND, height))
        middle = 0.5 * (rows.begin + rows.end) / height
        if not begin <= (middle * (2 - middle) if triangular else middle) < end:
            continue
        if stage == START:
            start_band(o, 1 / norm, rows, room)
        elif stage == MAKE_K:
            k_band(o, rows, room)
        elif stage == MAKE_H:
            h_band(o, rows, room)
        elif stage == MAKE_Y or stage == MAKE_LAST_Y:
            y_band(o, stage == MAKE_LAST_Y, rows, room)


cdef void run_stage(const Parameter* parameters, int count, Stage stage, real* room,
                    Member* me) noexcept nogil:
    cdef double work, total = 0, before = 0
    cdef int at
    for at in range(count):
        total += orthogonal_work(&parameters[at].orthogonal)
    # Neighbouring threads work out their common edge by one formula, so no band is lost or doubled.
    cdef double begin = total * me.index / me.count, end = total * (me.index + 1) / me.count
    for at in range(count):
        work = orthogonal_work(&parameters[at].orthogonal)
        if is_orthogonalized(&parameters[at]) and begin < before + work and before < end:
            run_bands(&parameters[at], stage, (begin - before) / work, (end - before) / work, room)
        before += work
    meet(me)


cdef void orthogonalize(const Parameter* parameters, int count, int steps, real* room,
                        Member* me) noexcept nogil:
    # Each of Muon's directions, in place.
    cdef int number
    run_stage(parameters, count, START, room, me)
    for number in range(1, steps + 1):
        run_stage(parameters, count, MAKE_K, room, me)
        run_stage(parameters, count, MAKE_H, room, me)
        run_stage(parameters, count, MAKE_LAST_Y if number == steps else MAKE_Y, room, me)
