from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t


cdef struct Member:
    # One thread's view of a job.
    Slot* slots
    int index
    int count
    int64_t round

ctypedef void (*Job)(void* task, Member* me) noexcept nogil


cdef struct Slot:
    # Each group of fields has a pair of cache lines to itself.
    int64_t round            # the last barrier that this thread reached
    char[120] gap1
    int64_t asleep
    PyThread_type_lock wakeup
    PyThread_type_lock exited
    char[104] gap2
    int64_t jobs           # counts the jobs handed to this thread
    Job job
    void* task
    Member member
    char[128] gap3


cdef class Team:
    cdef Slot* slots
    cdef readonly int size
    cdef int started
    cdef int forks
    cdef int64_t round
    cdef void forget_if_forked(self) noexcept nogil
    cdef int start_threads(self, int count) noexcept nogil
    cdef void run(self, Job job, void* task, int count) noexcept nogil
    cdef void end_threads(self) noexcept nogil


cdef void barrier(Member* me) noexcept nogil
cdef void run_alone(Job job, void* task) noexcept nogil
