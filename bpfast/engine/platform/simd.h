/* Vector primitives: the only place that knows an instruction set.
 *
 * The build defines BPFAST_BITS (32 or 64) and BPFAST_BYTES (16, 32 or 64). `vec` is a GCC
 * and Clang vector, so + - * / work on it. What has no operator comes from an intrinsic where
 * the compiler's flags allow one, and otherwise from a portable stand-in of the same width.
 */
#ifndef BPFAST_SIMD_H
#define BPFAST_SIMD_H

#include <stddef.h>
#include <stdint.h>

/* Atomics, all sequentially consistent. */
#define atomic_get(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define atomic_swap(p, value) __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST)
#define atomic_add(p, value) __atomic_fetch_add(p, value, __ATOMIC_SEQ_CST)
/* Into the first cache; only the second; or there, and out of every other core's. */
#define prefetch(p) __builtin_prefetch(p, 0, 3)
#define prefetch_far(p) __builtin_prefetch(p, 0, 2)
#define prefetch_to_write(p) __builtin_prefetch(p, 1, 2)

#if defined(__x86_64__)
#define relax() __builtin_ia32_pause()
#define ticks() __builtin_ia32_rdtsc()
#define get_float_mode() __builtin_ia32_stmxcsr()
#define set_float_mode(mode) __builtin_ia32_ldmxcsr(mode)
#define FLUSH_DENORMALS 0x8040 /* MXCSR's FTZ and DAZ */
#include <cpuid.h>
/* Fills in eax, ebx, ecx and edx, or leaves them alone where the processor has no such leaf. */
#define read_cpuid(leaf, part, r) __get_cpuid_count(leaf, part, r, r + 1, r + 2, r + 3)
/* XCR0: a bit for each set of registers that the system saves. It traps without OSXSAVE. */
#define saved_registers() \
    ({ uint32_t low; __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx"); low; })
#elif defined(__aarch64__)
#define relax() __asm__ volatile("isb")
#define ticks() ({ uint64_t t; __asm__ volatile("mrs %0, cntvct_el0" : "=r"(t)); t; })
#define get_float_mode() ({ uint64_t m; __asm__ volatile("mrs %0, fpcr" : "=r"(m)); m; })
#define set_float_mode(mode) __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(mode)))
#define FLUSH_DENORMALS (1 << 24) /* FPCR's FZ */
#define read_cpuid(leaf, part, r) ((void)0)
#define saved_registers() 0
#else
#error "bpfast needs GCC or Clang, and an x86-64 or AArch64 processor."
#endif

/* macOS saves a thread's AVX-512 registers only from their first use, so XCR0 does not tell. */
#if defined(__APPLE__) && defined(__x86_64__)
#include <sys/sysctl.h>
static inline int saves_avx512_on_demand(void) {
    int enabled = 0;
    size_t size = sizeof enabled;
    return sysctlbyname("hw.optional.avx512f", &enabled, &size, NULL, 0) == 0 && enabled;
}
#else
#define saves_avx512_on_demand() 0
#endif

#ifdef BPFAST_BITS

/* In the kernels, `cdef inline` is an order: constant sizes keep a tile in registers. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#define PRIMITIVE static CYTHON_INLINE

#if BPFAST_BITS == 32
typedef float real;
typedef int32_t lane_bits;
typedef uint32_t __attribute__((may_alias)) word;
#define BY_PRECISION(single, twice) single
#else
typedef double real;
typedef int64_t lane_bits;
typedef uint64_t __attribute__((may_alias)) word;
#define BY_PRECISION(single, twice) twice
#endif
#define MANTISSA_BITS BY_PRECISION(23, 52)
#define EXPONENT_BIAS BY_PRECISION(127, 1023)
#define WORD_BITS BPFAST_BITS
#define LANES (BPFAST_BYTES * 8 / BPFAST_BITS)

typedef real vec __attribute__((vector_size(BPFAST_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(BPFAST_BYTES), aligned(sizeof(real))));
typedef lane_bits bits __attribute__((vector_size(BPFAST_BYTES)));
typedef word words __attribute__((vector_size(BPFAST_BYTES)));

#if BPFAST_BYTES == 64 && defined(__AVX512F__)
#define AVX512
#define X86(op) BY_PRECISION(_mm512_##op##_ps, _mm512_##op##_pd)
#elif BPFAST_BYTES == 32 && defined(__AVX2__)
#define AVX2
#define X86(op) BY_PRECISION(_mm256_##op##_ps, _mm256_##op##_pd)
#elif BPFAST_BYTES == 16 && defined(__x86_64__)
#define X86(op) BY_PRECISION(_mm_##op##_ps, _mm_##op##_pd)
#elif BPFAST_BYTES == 16
#include <arm_neon.h>
#define NEON(op) BY_PRECISION(v##op##q_f32, v##op##q_f64)
#endif
#ifdef X86
#include <immintrin.h>
#endif

#if BPFAST_BYTES == 64 || defined(NEON)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

/* Which column of sizes.pyx applies. BPFAST_APPLE_SIZES lets another Arm machine test Apple's. */
#if defined(NEON) && (defined(__APPLE__) || defined(BPFAST_APPLE_SIZES))
enum { ON_X86 = 0, ON_ARM = 0, ON_APPLE = 1 };
#elif defined(NEON)
enum { ON_X86 = 0, ON_ARM = 1, ON_APPLE = 0 };
#else
enum { ON_X86 = 1, ON_ARM = 0, ON_APPLE = 0 };
#endif

/* EACH(f, x) is f(0, x), f(1, x), ... for every lane. */
#define EACH2(f, x, i) f(i, x), f(i + 1, x)
#define EACH4(f, x, i) EACH2(f, x, i), EACH2(f, x, i + 2)
#define EACH8(f, x, i) EACH4(f, x, i), EACH4(f, x, i + 4)
#if LANES == 2
#define EACH(f, x) EACH2(f, x, 0)
#elif LANES == 4
#define EACH(f, x) EACH4(f, x, 0)
#elif LANES == 8
#define EACH(f, x) EACH8(f, x, 0)
#else
#define EACH(f, x) EACH8(f, x, 0), EACH8(f, x, 8)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (bits){EACH(f, x)})
#endif
#define SAME(i, x) (x)
#define OFFSET(i, x) ((i) + (x))
#define PARTNER(i, x) (((i) ^ (x)) % LANES)
#define ZIP(i, x) ((x) + (i) / 2 + (i) % 2 * LANES)

PRIMITIVE vec load(const real *p) { return *(const unaligned_vec *)p; }
PRIMITIVE void store(real *p, vec v) { *(unaligned_vec *)p = v; }
/* v, from a register. GCC would sooner load it again for each of two fmas. */
#if defined(AVX512) || defined(AVX2)
PRIMITIVE vec held(vec v) { __asm__("" : "+v"(v)); return v; }
#else
#define held(v) (v)
#endif
PRIMITIVE vec splat(real x) { return (vec){EACH(SAME, x)}; }
PRIMITIVE vec lane_numbers(void) { return (vec){EACH(OFFSET, 0)}; }
PRIMITIVE vec zip_low(vec a, vec b) { return SHUFFLE(a, b, ZIP, 0); }
PRIMITIVE vec zip_high(vec a, vec b) { return SHUFFLE(a, b, ZIP, LANES / 2); }
PRIMITIVE vec absolute(vec a) { return (vec)((bits)a & ~(bits)splat(-0.0)); }
PRIMITIVE vec with_sign(vec size, vec sign) {
    return (vec)((bits)size | ((bits)sign & (bits)splat(-0.0)));
}

/* a > b ? yes : no */
PRIMITIVE vec where_greater(vec a, vec b, vec yes, vec no) {
#if defined(AVX512)
    return X86(mask_blend)(
        BY_PRECISION(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(a, b, _CMP_GT_OQ), no, yes);
#else
    bits mask = (bits)(a > b);
    return (vec)((mask & (bits)yes) | (~mask & (bits)no));
#endif
}

/* fma(a, b, c) is a * b + c. In maximum(a, b) and minimum(a, b), a NaN in b passes on. */
#if defined(AVX512) || defined(AVX2)
#define vector_fma X86(fmadd)
#elif defined(NEON)
#define vector_fma(a, b, c) NEON(fma)(c, a, b)
#else
#define vector_fma(a, b, c) ((a) * (b) + (c))
#endif
#if defined(X86)
#define maximum X86(max)
#define minimum X86(min)
#define square_root X86(sqrt)
#elif defined(NEON)
#define maximum NEON(max)
#define minimum NEON(min)
#define square_root NEON(sqrt)
#else
#define ROOT(i, x) __builtin_sqrt(x[i])
PRIMITIVE vec maximum(vec a, vec b) { return where_greater(a, b, a, b); }
PRIMITIVE vec minimum(vec a, vec b) { return where_greater(b, a, a, b); }
PRIMITIVE vec square_root(vec a) { return (vec){EACH(ROOT, a)}; }
#endif

/* The first n lanes, 0 <= n <= LANES. The rest load as zero, and their memory is untouched. */
#if defined(AVX512)
PRIMITIVE vec load_first(const real *p, int n) { return X86(maskz_loadu)((1u << n) - 1, p); }
PRIMITIVE void store_first(real *p, vec v, int n) { X86(mask_storeu)(p, (1u << n) - 1, v); }
#elif defined(NEON)
/* NEON has no masked moves, so a tail is half a vector, one lane, or both. */
#define HALF(op) BY_PRECISION(v##op##_f32, v##op##_f64)
#define LANE(op) BY_PRECISION(v##op##q_lane_f32, v##op##q_lane_f64)
PRIMITIVE vec load_first(const real *p, int n) {
    if (n == LANES) return load(p);
    if (n < LANES / 2) return n ? (vec)LANE(ld1)(p, splat(0), 0) : splat(0);
    vec low = HALF(combine)(HALF(ld1)(p), HALF(dup_n)(0));
    return n > LANES / 2 ? (vec)LANE(ld1)(p + LANES / 2, low, LANES / 2) : low;
}
PRIMITIVE void store_first(real *p, vec v, int n) {
    if (n == LANES) {
        store(p, v);
    } else if (n >= LANES / 2) {
        HALF(st1)(p, HALF(get_low)(v));
        if (n > LANES / 2) LANE(st1)(p + LANES / 2, v, LANES / 2);
    } else if (n) {
        LANE(st1)(p, v, 0);
    }
}
#else
PRIMITIVE vec load_first(const real *p, int n) {
#if defined(AVX2)
    return X86(maskload)(p, (__m256i)(lane_numbers() < splat(n)));
#else
#define PRESENT(i, x) ((i) < n ? x[i] : 0)
    return n == LANES ? load(p) : (vec){EACH(PRESENT, p)};
#endif
}
PRIMITIVE void store_first(real *p, vec v, int n) {
    for (int i = 0; i < LANES; i++)
        if (i < n) p[i] = v[i];
}
#endif

/* The sum, or the largest, of all lanes, in every lane. */
#define PLUS(a, b) ((a) + (b))
#define FOLD(op, v, span) if (LANES > span) v = op(v, SHUFFLE(v, v, PARTNER, span));
#define ACROSS(op, v) FOLD(op, v, 8) FOLD(op, v, 4) FOLD(op, v, 2) FOLD(op, v, 1) return v;
PRIMITIVE vec sum_across(vec v) { ACROSS(PLUS, v) }
PRIMITIVE vec max_across(vec v) { ACROSS(maximum, v) }
PRIMITIVE real first_lane(vec v) { return v[0]; }

/* Bit i says that lane i has any bit set. */
PRIMITIVE word nonzero_lanes(vec v) {
#if defined(AVX512)
    return BY_PRECISION(_mm512_test_epi32_mask, _mm512_test_epi64_mask)((__m512i)v, (__m512i)v);
#elif defined(X86)
    return X86(movemask)((vec)((bits)v == 0)) ^ ((1 << LANES) - 1);
#elif defined(NEON)
#define LANE_BIT(i, x) ((x) << (i))
    words marks = (words)((bits)v != 0) & (words){EACH(LANE_BIT, 1)};
    return BY_PRECISION(vaddvq_u32((uint32x4_t)marks), vaddvq_u64((uint64x2_t)marks));
#else
    word lanes = 0;
    for (int i = 0; i < LANES; i++) lanes |= (word)(((bits)v)[i] != 0) << i;
    return lanes;
#endif
}
/* Shifts each lane of `marks` up by a bit, which says that v's lane has any bit set. */
PRIMITIVE vec push_nonzero(vec marks, vec v) {
    return (vec)(((words)marks << 1) - (words)((bits)v != 0));
}
#define count_bits __builtin_popcountll
#define lowest_bit(marks) ((size_t)(unsigned)__builtin_ctzll(marks))

/* With BPFAST_PAIRS, a float32 lane can hold two bfloat16 values, the first in its low half.
 * pair_down takes them from the same lane of a and b; pair_across from neighbouring lanes.
 * pair_fma(a, b, c) is c plus both products. */
#ifdef BPFAST_PAIRS
#define PAIRS 1
#else
#define PAIRS 0
#endif
#if PAIRS && defined(__AVX512BF16__)
PRIMITIVE vec pair_across(vec a, vec b) { return (vec)_mm512_cvtne2ps_pbh(b, a); }
PRIMITIVE vec pair_down(vec a, vec b) {
#define INTERLEAVE(i, x) ((i) | ((i) + LANES) << 16)
    return (vec)_mm512_permutexvar_epi16((__m512i)(bits){EACH(INTERLEAVE, 0)},
                                         (__m512i)pair_across(a, b));
}
PRIMITIVE vec pair_fma(vec a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
#define ALTERNATE(i, x) (2 * (i) + (x))
#define HIGH(v) ((words)(v) & 0xffff0000)
#define NEAREST(v) HIGH((words)(v) + 0x7fff + ((words)(v) >> 16 & 1))
PRIMITIVE vec pair_down(vec a, vec b) { return (vec)(NEAREST(a) >> 16 | NEAREST(b)); }
PRIMITIVE vec pair_across(vec a, vec b) {
    return pair_down(SHUFFLE(a, b, ALTERNATE, 0), SHUFFLE(a, b, ALTERNATE, 1));
}
PRIMITIVE vec pair_fma(vec a, vec b, vec c) {
    return c + (vec)HIGH(a) * (vec)HIGH(b) + (vec)((words)a << 16) * (vec)((words)b << 16);
}
#endif

/* Adding ROUNDER rounds a small number to a whole one, which then sits in the low bits. */
#define ROUNDER ((real)(3LL << (MANTISSA_BITS - 1)))

/* v * 2^n for a whole n, right through overflow and underflow. */
PRIMITIVE vec times_power_of_two(vec v, vec n) {
#if defined(AVX512)
    return X86(scalef)(v, n);
#else
    vec half = n * 0.5f + ROUNDER, rest = n - (half - ROUNDER) + ROUNDER;
    return v * (vec)(((words)half + EXPONENT_BIAS) << MANTISSA_BITS)
             * (vec)(((words)rest + EXPONENT_BIAS) << MANTISSA_BITS);
#endif
}

/* floor(log2(v)) for a positive normal v. */
PRIMITIVE vec exponent_of(vec v) {
    return (vec)(((bits)v >> MANTISSA_BITS) + (bits)splat(ROUNDER)) - (ROUNDER + EXPONENT_BIAS);
}

#endif
#endif
