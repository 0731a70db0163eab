# Small layers on several threads: each thread has a replica, and only weights pass between cores.
#
# A replica holds the weights during a thread's forward and backward pass, and is then overwritten
# with the descent over that thread's rows. Each chunk's owner adds those up, updates the chunk, and
# writes it back. So a cache line is always written by the core that last read it, which between
# two dies costs a quarter of any other exchange.
#
# Needs: platform/sizes, matmul/layout, solvers

from bpfast.engine.platform.simd cimport prefetch, real


cdef struct Replicas:
    real** of                # each thread's
    Py_ssize_t size          # of the layers that are replicated
    int holders              # the threads that have one
    int workers              # those of them that have rows in this block


cdef inline void replicate(const Parameter* p, Span part, real* replica) noexcept nogil:
    copy_unpadded(replica + p.place + part.begin, p.values.panels.data + part.begin,
                  part.end - part.begin)


cdef void fill_replica(const Parameter* parameters, int count, real* replica) noexcept nogil:
    cdef int number
    for number in range(count):
        if parameters[number].shards > 1:
            replicate(&parameters[number], Span(0, parameters[number].size), replica)


cdef inline void fetch_replica(Replicas replicas, int thread) noexcept nogil:
    # The new weights can be on their way while the next rows are gathered.
    cdef Py_ssize_t at, end = min(replicas.size * <Py_ssize_t>sizeof(real), FETCHED_BYTES)
    if thread < replicas.holders:
        for at from 0 <= at < end by CACHE_LINE:
            prefetch(<const char*>replicas.of[thread] + at)


cdef inline real* sum_replicas(const Parameter* p, Span part, Replicas replicas) noexcept nogil:
    # The workers' descents, added pairwise into the first replica.
    cdef Py_ssize_t at = p.place + part.begin
    cdef int thread, reach = 1
    while reach < replicas.workers:
        for thread from 0 <= thread < replicas.workers by 2 * reach:
            add_to(replicas.of[thread] + at, replicas.of[thread + reach] + at,
                   part.end - part.begin)
        reach *= 2
    return replicas.of[0] + at
