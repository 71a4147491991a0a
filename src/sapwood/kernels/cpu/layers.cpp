// What lies between a layer's matrix multiplications, each in one pass over memory and in fp32. Arrays are [rows, width].
#include "vectors.hpp"

// Waking the other threads costs more than a small array takes.
#define OVER_ROWS _Pragma("omp parallel for num_threads(threads) schedule(static) if (rows * width > 16384)")

template <class T, class Y = T>
void rms_norm(i64 threads, i64 rows, i64 width, const T* x, const f32* weight, f32 epsilon, Y* y, f32* factor) {
    OVER_ROWS
    for (i64 row = 0; row < rows; row++) {
        const T* in = x + row * width;
        Vec squares{};
        each_vector(width, VECTOR_BODY(at, n) { squares += load(in + at, n) * load(in + at, n); });
        f32 f = factor[row] = 1 / std::sqrt(total(squares) / width + epsilon);
        each_vector(width, VECTOR_BODY(at, n) {
            store(y + row * width + at, load(in + at, n) * f * load(weight + at, n), n);
        });
    }
}

// Each thread adds to its own row of d_weight [threads, width], so that the sum's order is fixed.
template <class T, class Y = T>
void rms_norm_backward(i64 threads, i64 rows, i64 width, const T* x, const f32* weight, const f32* factor,
                       const Y* d_y, T* d_x, f32* d_weight) {
    OVER_ROWS
    for (i64 row = 0; row < rows; row++) {
        const T* in = x + row * width;
        const Y* d_out = d_y + row * width;
        f32 f = factor[row], *sums = d_weight + omp_get_thread_num() * width;
        Vec along{};
        each_vector(width, VECTOR_BODY(at, n) {
            Vec product = load(d_out + at, n) * load(in + at, n) * f;
            store(sums + at, load(sums + at, n) + product, n);
            along += product * load(weight + at, n);
        });
        f32 shrink = total(along) / width * f;
        each_vector(width, VECTOR_BODY(at, n) {
            Vec d = load(d_out + at, n) * load(weight + at, n) - load(in + at, n) * shrink;
            store(d_x + row * width + at, d * f, n);
        });
    }
}

template <class T>
void swiglu(i64 threads, i64 rows, i64 width, const T* gate, const T* up, T* y) {
    OVER_ROWS
    for (i64 row = 0; row < rows; row++)
        each_vector(width, VECTOR_BODY(at, n) {
            at += row * width;
            Vec g = load(gate + at, n);
            store(y + at, g * sigmoid(g) * load(up + at, n), n);
        });
}

// In place: gate and up become their gradients, and d_y becomes y, which the forward pass then need not keep.
template <class T>
void swiglu_backward(i64 threads, i64 rows, i64 width, T* gate, T* up, T* d_y) {
    OVER_ROWS
    for (i64 row = 0; row < rows; row++)
        each_vector(width, VECTOR_BODY(at, n) {
            at += row * width;
            Vec g = load(gate + at, n), u = load(up + at, n), d = load(d_y + at, n), s = sigmoid(g);
            store(gate + at, d * u * s * (1 + g * (1 - s)), n);
            store(up + at, d * g * s, n);
            store(d_y + at, g * s * u, n);
        });
}

// x is [rows, heads, size], and cos and sin [rows, size]. Going backward, it applies the transposed map.
template <class T>
void rotate(i64 threads, i64 rows, i64 heads, i64 size, const T* x, const f32* cos, const f32* sin, i64 backward,
            T* y) {
    i64 width = heads * size, half = size / 2;
    OVER_ROWS
    for (i64 row = 0; row < rows; row++)
        for (i64 head = row * width; head < (row + 1) * width; head += size)
            each_vector(half, VECTOR_BODY(at, n) {
                const f32 *c = cos + row * size + at, *s = sin + row * size + at;
                Vec a = load(x + head + at, n), b = load(x + head + half + at, n);
                Vec from_b = backward ? load(s + half, n) : -load(s, n);
                Vec from_a = backward ? -load(s, n) : load(s + half, n);
                store(y + head + at, a * load(c, n) + b * from_b, n);
                store(y + head + half + at, b * load(c + half, n) + a * from_a, n);
            });
}

template <class T>
void accumulate(i64 threads, i64 rows, i64 width, const T* x, f32* sums) {
    OVER_ROWS
    for (i64 row = 0; row < rows; row++)
        each_vector(width, VECTOR_BODY(at, n) {
            at += row * width;
            store(sums + at, load(sums + at, n) + load(x + at, n), n);
        });
}

#define EXPORT_ALL(T)                                          \
    EXPORT(rms_norm, T) EXPORT(rms_norm_backward, T) EXPORT(swiglu, T) \
    EXPORT(swiglu_backward, T) EXPORT(rotate, T) EXPORT(accumulate, T)
EXPORT_ALL(f32)
EXPORT_ALL(bf16)
extern "C" {
auto rounded_rms_norm_bf16 = &rms_norm<f32, bf16>;
auto rounded_rms_norm_backward_bf16 = &rms_norm_backward<f32, bf16>;
}
