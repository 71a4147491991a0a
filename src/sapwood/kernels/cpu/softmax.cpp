// The head's softmax over rows of raw logits [rows, width], each multiplied by its row's factor.
#include "vectors.hpp"

// A logit less its row's largest. The floor keeps 0 * -inf out of the entropy; lanes past the row's end get it too.
template <class T>
INLINE Vec shifted(const T* raw, i64 n, f32 top, f32 factor) {
    Vec z = (load(raw, n) - top) * factor;
    for (i64 lane = n; lane < W; lane++) z[lane] = -1e4f;
    return z < -1e4f ? splat(-1e4f) : z;
}

// sums [4, rows]: the largest raw logit; and, with z shifted and e = exp(z), the sums of e, e * z and e * e.
template <class T>
void softmax_sums(i64 threads, i64 rows, i64 width, const T* raw, const f32* factor, f32* sums) {
#pragma omp parallel for num_threads(threads) schedule(static) if (rows * width > 16384)
    for (i64 row = 0; row < rows; row++) {
        const T* in = raw + row * width;
        Vec tops = splat(-INFINITY);
        each_vector(width, VECTOR_BODY(at, n) {
            Vec x = load(in + at, n);
            for (i64 lane = n; lane < W; lane++) x[lane] = -INFINITY;
            tops = larger(tops, x);
        });
        f32 top = -INFINITY;
        for (int lane = 0; lane < W; lane++) top = std::max(top, tops[lane]);
        // Short runs are added in double, or a lane that holds the likeliest token would lose all the rare ones.
        double mass = 0, weighted = 0, squares = 0;
        for (i64 first = 0; first < width; first += 64 * W) {
            Vec m{}, w{}, s{};
            each_vector(std::min<i64>(64 * W, width - first), VECTOR_BODY(at, n) {
                Vec z = shifted(in + first + at, n, top, factor[row]), e = exp_negative(z);
                m += e, w += e * z, s += e * e;
            });
            mass += total(m), weighted += total(w), squares += total(s);
        }
        sums[row] = top, sums[rows + row] = mass, sums[2 * rows + row] = weighted, sums[3 * rows + row] = squares;
    }
}

// Overwrites each logit with e * (constant + slope * z), plus `bonus` at the row's targets, which are first[row] up
// to first[row + 1]. The two nearly cancel at a likely target, so they meet in fp32, before any rounding.
template <class T>
void softmax_gradient(i64 threads, i64 rows, i64 width, T* raw, const f32* factor, const f32* top, const f32* constant,
                      const f32* slope, const i64* first, const i64* ids, const f32* bonus) {
#pragma omp parallel num_threads(threads) if (rows * width > 16384)
    {
        std::vector<f32> scratch(sizeof(T) == 4 ? 0 : width);
#pragma omp for schedule(static)
        for (i64 row = 0; row < rows; row++) {
            T* in = raw + row * width;
            f32* out = scratch.empty() ? (f32*)in : scratch.data();
            f32 t = top[row], f = factor[row], c = constant[row], s = slope[row];
            each_vector(width, VECTOR_BODY(at, n) {
                Vec z = shifted(in + at, n, t, f);
                store(out + at, exp_negative(z) * (c + s * z), n);
            });
            for (i64 target = first[row]; target < first[row + 1]; target++) out[ids[target]] += bonus[target];
            if (!scratch.empty()) each_vector(width, VECTOR_BODY(at, n) { store(in + at, load(out + at, n), n); });
        }
    }
}

EXPORT(softmax_sums, f32)
EXPORT(softmax_sums, bf16)
EXPORT(softmax_gradient, f32)
EXPORT(softmax_gradient, bf16)
