// Vectors of floats as wide as this CPU's, through the vector extensions of GCC and Clang.
#pragma once
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

// AMD's cores (SSE4a is theirs alone) multiply pairs of bf16 at twice the rate of fp32. Intel's gain only from AMX.
#if defined(__AVX512BF16__) && defined(__SSE4A__)
#define BF16_PRODUCTS
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif
constexpr int LINE = 16;  // floats in a cache line

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

using i64 = int64_t;
using f32 = float;
using bf16 = uint16_t;
typedef float Vec __attribute__((vector_size(4 * W), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * W), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * W)));
typedef uint16_t Halves __attribute__((vector_size(2 * W)));

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Products go along their inner size in words: one fp32, or two bf16 in a row. A word travels as the bits of a float.
template <class T>
constexpr int PER_WORD = 4 / sizeof(T);

// The words of n numbers in a row, which fit one vector.
template <class T>
INLINE Vec words_along(const T* from, i64 n) {
    Vec v{};
    memcpy(&v, from, sizeof(T) * n);
    return v;
}

// The first n lanes come from memory; the others are 0.
INLINE Vec load(const f32* from, i64 n) { return words_along(from, n); }
INLINE Vec load(const bf16* from, i64 n) {
#ifdef BF16_PRODUCTS
    return (Vec)((Bits)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1 << n) - 1, from)) << 16);
#else
    Halves h{};
    memcpy(&h, from, 2 * n);
    return (Vec)(__builtin_convertvector(h, Bits) << 16);
#endif
}
INLINE void store(f32* to, Vec v, i64 n) { memcpy(to, &v, 4 * n); }
INLINE void store(bf16* to, Vec v, i64 n) {
#ifdef BF16_PRODUCTS
    _mm256_mask_storeu_epi16(to, (1 << n) - 1, (__m256i)_mm512_cvtneps_pbh(v));
#else
    Bits bits = (Bits)v, nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    Halves h = __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7FC0, Halves);
    memcpy(to, &h, 2 * n);
#endif
}

// The words of n columns of a matrix. With bf16, `below` is the next row, or null for zeros.
INLINE Vec words_down(const f32* from, const f32*, i64 n) { return load(from, n); }
INLINE Vec words_down(const bf16* from, const bf16* below, i64 n) {
    return (Vec)((Bits)load(from, n) >> 16 | (below ? (Bits)load(below, n) : Bits{}));
}

#ifdef BF16_PRODUCTS
// The words of two rows, which are rounded on the way.
INLINE Vec words_down(Vec above, Vec below) {
    constexpr Bits column = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Vec)_mm512_permutexvar_epi16((__m512i)(column | (column + W) << 16),
                                         (__m512i)_mm512_cvtne2ps_pbh(below, above));
}
#endif

// sums[i][j] += the word at left(i) * the j-th vector of words at `right`: one step of a matrix product of T, whose
// sums fill the registers.
template <class T, int R, int C, class Left>
INLINE void add_outer_product(Vec (&sums)[R][C], Left left, const f32* right) {
    Vec across[C];
    UNROLLED for (int j = 0; j < C; j++) across[j] = load(right + j * W, W);
    UNROLLED for (int i = 0; i < R; i++) {
        uint32_t word;
        memcpy(&word, left(i), 4);
        Vec down = (Vec)(word + Bits{});
        UNROLLED for (int j = 0; j < C; j++)
            if constexpr (sizeof(T) == 2) {
#ifdef BF16_PRODUCTS
                sums[i][j] = _mm512_dpbf16_ps(sums[i][j], (__m512bh)down, (__m512bh)across[j]);
#endif
            } else {
#if defined(__FMA__) && !defined(__AVX512F__)
                // With only 16 registers, GCC loads a factor again for each use, which takes longer than the sums.
                asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums[i][j]) : "v"(down), "v"(across[j]));
#else
                sums[i][j] += down * across[j];
#endif
            }
    }
}

INLINE float total(Vec v) {
    float sum = 0;
    for (int lane = 0; lane < W; lane++) sum += v[lane];
    return sum;
}

// The lanes of one half of a and of b, in turn.
template <int Half, int... Lane>
INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (Half * W / 2 + Lane / 2 + Lane % 2 * W)...);
#else
    return __builtin_shuffle(a, b, Ints{(Half * W / 2 + Lane / 2 + Lane % 2 * W)...});
#endif
}

INLINE void transpose(Vec (&rows)[W]) {
    constexpr auto lanes = std::make_integer_sequence<int, W>();
    UNROLLED for (int round = 1; round < W; round *= 2) {
        Vec zipped[W];
        UNROLLED for (int i = 0; i < W / 2; i++) {
            zipped[2 * i] = zip<0>(rows[i], rows[i + W / 2], lanes);
            zipped[2 * i + 1] = zip<1>(rows[i], rows[i + W / 2], lanes);
        }
        UNROLLED for (int i = 0; i < W; i++) rows[i] = zipped[i];
    }
}

INLINE void fetch_line(const void* at) { __builtin_prefetch(at, 0, 2); }  // into the second-level cache

INLINE i64 parts(i64 size, i64 most) { return (size + most - 1) / most; }

// Calls body(at, n) over [0, size), with n a constant W for all but the last few.
template <class Body>
INLINE void each_vector(i64 size, Body body) {
    i64 at = 0;
    for (; at + W <= size; at += W) body(at, W);
    if (at < size) body(at, size - at);
}
#define VECTOR_BODY(at, n) [&](i64 at, i64 n) __attribute__((always_inline))

// exp(x) for x up to about 0, to one part in 1e7. NaN stays NaN. Below -50 it gives 0: such terms vanish beside a
// sum's largest, and would go on to make denormal numbers, which slow every product that meets them.
INLINE Vec exp_negative(Vec x) {
    const float round = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    Vec shifted = x * 1.44269504f + round, n = shifted - round;
    Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vec p = r * (1.f / 5040) + 1.f / 720;
    for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) p = p * r + coefficient;
    return x < -50.f ? Vec{} : p * (Vec)(((Bits)shifted + 127) << 23);
}

INLINE Vec sigmoid(Vec x) {
    Vec e = exp_negative(x > 0 ? -x : x);
    return (x > 0 ? splat(1) : e) / (1 + e);
}

// Python finds the variant of a kernel for type T through the pointer NAME_T.
#define EXPORT(name, T) \
    extern "C" {        \
    auto name##_##T = &name<T>; \
    }
