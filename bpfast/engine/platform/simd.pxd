from libc.stdint cimport int64_t, uint64_t


cdef extern from "simd.h" nogil:
    int64_t atomic_get(const int64_t* p)
    int64_t atomic_swap(int64_t* p, int64_t value)
    int64_t atomic_add(int64_t* p, int64_t value)
    void relax()
    uint64_t ticks()
    void prefetch(const void* p)
    void prefetch_far(const void* p)
    void prefetch_to_write(const void* p)

    const uint64_t FLUSH_DENORMALS
    uint64_t get_float_mode()
    void set_float_mode(uint64_t mode)
    void read_cpuid(unsigned leaf, unsigned part, unsigned* registers)
    unsigned saved_registers()
    bint saves_avx512_on_demand()

    # The header chooses the true types. Cython only has to know that they do arithmetic.
    ctypedef double real
    ctypedef double vec
    ctypedef uint64_t word
    enum:
        WORD_BITS
        PAIRS
        LANES
        REGISTERS
        ON_X86
        ON_ARM
        ON_APPLE
        MANTISSA_BITS
        EXPONENT_BIAS
    const real ROUNDER

    vec load(const real* p)
    vec load_first(const real* p, int n)
    void store(real* p, vec v)
    void store_first(real* p, vec v, int n)
    vec held(vec v)
    vec splat(real x)
    vec lane_numbers()
    real first_lane(vec v)
    vec zip_low(vec a, vec b)
    vec zip_high(vec a, vec b)
    vec sum_across(vec v)
    vec max_across(vec v)
    vec fma "vector_fma"(vec a, vec b, vec c)
    vec maximum(vec a, vec b)
    vec minimum(vec a, vec b)
    vec absolute(vec a)
    vec with_sign(vec size, vec sign)
    vec where_greater(vec a, vec b, vec yes, vec no)
    vec square_root(vec a)
    vec times_power_of_two(vec v, vec n)
    vec exponent_of(vec v)

    word nonzero_lanes(vec v)
    vec push_nonzero(vec marks, vec v)
    int count_bits(word marks)
    Py_ssize_t lowest_bit(uint64_t marks)

    vec pair_down(vec a, vec b)
    vec pair_across(vec a, vec b)
    vec pair_fma(vec a, vec b, vec c)
