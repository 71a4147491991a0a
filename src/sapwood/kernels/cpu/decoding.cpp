// The sampler's kernels: frozen linear layers, attention over pages, and all layers of a dense decoder in one call.
#include "packed.hpp"
#include "paged.hpp"

namespace {

// The factor that gives a row a root mean square of 1.
float inverse_rms(const f32* x, i64 width, float epsilon) {
    Vec squares{};
    each_vector(width, VECTOR_BODY(at, n) { squares += load(x + at, n) * load(x + at, n); });
    return 1 / std::sqrt(total(squares) / width + epsilon);
}

// In place: the head's norm, if it has a weight, and then its rotation, with the halves as the pairs.
void normalise_and_rotate(f32* x, i64 width, const f32* norm, float epsilon, const f32* cos, const f32* sin) {
    if (norm) {
        float factor = inverse_rms(x, width, epsilon);
        each_vector(width, VECTOR_BODY(at, n) { store(x + at, load(x + at, n) * factor * load(norm + at, n), n); });
    }
    i64 half = width / 2;
    each_vector(half, VECTOR_BODY(at, n) {
        Vec low = load(x + at, n), high = load(x + half + at, n);
        store(x + at, low * load(cos + at, n) - high * load(sin + at, n), n);
        store(x + half + at, high * load(cos + half + at, n) + low * load(sin + half + at, n), n);
    });
}

// One row of the table that cpu/decoding.py builds. A part that the layer lacks is null.
struct DenseLayer {
    const f32 *attention_norm, *query_norm, *key_norm, *mlp_norm;
    const f32 *qkv_bias, *output_bias;
    const void *qkv, *output, *gate_up, *down;
    i64 window;
};

struct PagePointers {
    void *keys, *values;
};

}  // namespace

// How many outputs a panel has.
template <class T>
void panel_width(i64, i64* width) {
    *width = PANEL;
}

// Packs a matrix [outputs, inputs], given as either `wide` or `same`. Each vector of its outputs goes into one half of
// a panel: half number `first`, `first + step` and so on. Halves that it does not fill, up to `halves`, get zeros.
template <class T>
void pack(i64 threads, i64 outputs, i64 inputs, const f32* wide, const T* same, i64 first, i64 step, i64 halves,
          T* packed) {
    i64 depth = parts(inputs, PER_WORD<T>), stride = parts(depth, W) * W * PER_WORD<T>;
#pragma omp parallel num_threads(threads)
    {
        // Memory is quickest when it is read straight through, so the rows are first copied as they lie.
        std::vector<T> rows(W * stride);
#pragma omp for
        for (i64 half = first; half < halves; half += step) {
            for (i64 i = 0; i < W; i++) {
                i64 row = half / step * W + i;
                T* copy = &rows[i * stride];
                if (row >= outputs) {
                    std::fill_n(copy, inputs, T{});
                } else if (same) {
                    std::copy_n(same + row * inputs, inputs, copy);
                } else {
                    const f32* from = wide + row * inputs;
                    each_vector(inputs, VECTOR_BODY(at, n) { store(copy + at, load(from + at, n), n); });
                }
            }
            f32* to = (f32*)packed + half / 2 * depth * PANEL + half % 2 * W;
            for (i64 k = 0; k < depth; k += W) {
                Vec square[W];
                UNROLLED for (int i = 0; i < W; i++)
                    square[i] = words_along(&rows[i * stride + k * PER_WORD<T>], W * PER_WORD<T>);
                transpose(square);
                for (i64 i = 0; i < std::min<i64>(W, depth - k); i++) store(to + (k + i) * PANEL, square[i], W);
            }
        }
    }
}

// y [rows, outputs] = x [rows, inputs] @ the packed weight, plus the bias if there is one.
template <class T>
void packed_linear(i64 threads, i64 rows, i64 inputs, i64 outputs, const T* x, const T* packed, const f32* bias, T* y) {
    InputRows<T> given(rows, inputs);
    for (i64 row = 0; row < rows; row++)
        each_vector(inputs, VECTOR_BODY(at, n) { given.put(row, at, load(x + row * inputs + at, n), n); });
    Packed<T> weight(packed, outputs, inputs);
#pragma omp parallel num_threads(threads)
    multiply(given, rows, weight, weight, by_columns(outputs, [=](i64 row, i64 at, Vec sums, i64 n) {
                 store(y + row * outputs + at, bias ? sums + load(bias + at, n) : sums, n);
             }));
}

template <class T>
void paged_attention(i64 threads, i64 span_count, const i64* first_token, const i64* length, const i64* first_page,
                     const i64* pages, i64 heads, i64 key_heads, i64 width, i64 value_width, const f32* queries,
                     T* keys, T* values, float scale, i64 window, float soft_cap, const f32* sinks, f32* output) {
    Spans spans{span_count, first_token, length, first_page, pages};
    PagedLayer<T> layer{keys, values, heads, key_heads, width, value_width, window, scale, soft_cap, sinks};
    QueryTiles tiles(spans, heads, key_heads);
#pragma omp parallel num_threads(threads)
    attend(layer, spans, tiles, queries, heads * width, output, [](i64, i64) {});
}

// Takes the new tokens' `hidden` [tokens, hidden_width] through all layers, in place, and writes their keys and values
// into their `slots`. Results are rounded to T wherever the model's own layers would round them.
template <class T>
void dense_decoder(i64 threads, i64 span_count, const i64* first_token, const i64* length, const i64* first_page,
                   const i64* pages, const i64* slots, i64 layer_count, const DenseLayer* layers,
                   const PagePointers* caches, i64 hidden_width, i64 inner_width, i64 heads, i64 key_heads, i64 width,
                   float scale, float epsilon, const f32* cos, const f32* sin, f32* hidden) {
    Spans spans{span_count, first_token, length, first_page, pages};
    i64 tokens = first_token[span_count], query_width = heads * width, qkv_width = (heads + 2 * key_heads) * width;
    QueryTiles tiles(spans, heads, key_heads);
    std::vector<f32> qkv(tokens * qkv_width), attended(tokens * query_width);
    InputRows<T> normed(tokens, hidden_width), mixed(tokens, query_width), inner(tokens, inner_width);

    auto normalise = [&](const f32* weight) {
#pragma omp for
        for (i64 token = 0; token < tokens; token++) {
            const f32* x = hidden + token * hidden_width;
            float factor = inverse_rms(x, hidden_width, epsilon);
            each_vector(hidden_width, VECTOR_BODY(at, n) {
                normed.put(token, at, load(x + at, n) * factor * load(weight + at, n), n);
            });
        }
    };
    auto add_to_hidden = [&](const f32* bias) {
        return by_columns(hidden_width, [=](i64 token, i64 at, Vec sums, i64 n) {
            f32* x = hidden + token * hidden_width + at;
            store(x, load(x, n) + round_to<T>(bias ? sums + load(bias + at, n) : sums), n);
        });
    };
    auto place_in_pages = [&](const DenseLayer& layer, const PagedLayer<T>& cache) {
#pragma omp for
        for (i64 token = 0; token < tokens; token++) {
            f32* x = &qkv[token * qkv_width];
            for (i64 head = 0; head < heads + key_heads; head++) {
                const f32* norm = head < heads ? layer.query_norm : layer.key_norm;
                normalise_and_rotate(x + head * width, width, norm, epsilon, cos + token * width, sin + token * width);
            }
            i64 page = slots[token] / PAGE, place = slots[token] % PAGE;
            for (i64 head = 0; head < key_heads; head++) {
                const f32 *key = x + (heads + head) * width, *value = key + key_heads * width;
                T *keys = cache.key_page(page, head) + place, *values = cache.value_page(page, head) + place * width;
                each_vector(width, VECTOR_BODY(at, n) {
                    T rounded[W];
                    store(rounded, load(key + at, n), W);
                    for (i64 i = 0; i < n; i++) keys[(at + i) * PAGE] = rounded[i];
                    store(values + at, load(value + at, n), n);
                });
            }
        }
    };

#pragma omp parallel num_threads(threads)
    for (i64 number = 0; number < layer_count; number++) {
        const DenseLayer& layer = layers[number];
        PagedLayer<T> cache{(T*)caches[number].keys, (T*)caches[number].values, heads, key_heads, width, width,
                            layer.window, scale, 0, nullptr};
        Packed<T> to_qkv(layer.qkv, qkv_width, hidden_width), to_output(layer.output, hidden_width, query_width);
        Packed<T> gate_up(layer.gate_up, parts(inner_width, W) * PANEL, hidden_width);
        Packed<T> down(layer.down, hidden_width, inner_width);
        Packed<T> next(layers[(number + 1) % layer_count].qkv, qkv_width, hidden_width);

        normalise(layer.attention_norm);
        multiply(normed, tokens, to_qkv, to_output, by_columns(qkv_width, [&](i64 token, i64 at, Vec sums, i64 n) {
                     if (layer.qkv_bias) sums += load(layer.qkv_bias + at, n);
                     store(&qkv[token * qkv_width + at], round_to<T>(sums), n);
                 }));
#pragma omp barrier
        place_in_pages(layer, cache);
        attend(cache, spans, tiles, qkv.data(), qkv_width, attended.data(), [&](i64 token, i64 head) {
            const f32* x = &attended[token * query_width + head * width];
            each_vector(width, VECTOR_BODY(at, n) { mixed.put(token, head * width + at, load(x + at, n), n); });
        });
#pragma omp barrier
        multiply(mixed, tokens, to_output, gate_up, add_to_hidden(layer.output_bias));
#pragma omp barrier
        normalise(layer.mlp_norm);
        // A panel holds a vector of gates, and the vector of ups that goes with it.
        multiply(normed, tokens, gate_up, down, [&](i64 token, i64 panel, Vec gates, Vec ups) {
            gates = round_to<T>(gates);
            Vec product = gates * sigmoid(gates) * round_to<T>(ups);
            if ((panel + 1) * W <= inner_width) return inner.put(token, panel * W, product, W);
            inner.put(token, panel * W, product, inner_width - panel * W);
        });
#pragma omp barrier
        multiply(inner, tokens, down, next, add_to_hidden(nullptr));
#pragma omp barrier
    }
}

EXPORT(panel_width, f32)
EXPORT(pack, f32)
EXPORT(pack, bf16)
EXPORT(packed_linear, f32)
EXPORT(packed_linear, bf16)
EXPORT(paged_attention, f32)
EXPORT(paged_attention, bf16)
EXPORT(dense_decoder, f32)
EXPORT(dense_decoder, bf16)
