// Attention under a range mask, tile by tile, with the softmax taken on the way.
//
// A tile is LANES queries of one key head: the G query heads of a token lie side by side. Queries run along the
// vectors, so the softmax needs no sum across lanes, and the keys may be any list: just those that the tile sees.
#include "vectors.hpp"

namespace {

constexpr int COLUMNS = W == 8 ? 2 : 4;  // vectors a row of the product's kernel: 6 such rows fill the registers
constexpr int VECTORS = W == 16 ? 4 : 32 / W, LANES = VECTORS * W, KEYS = 48;

template <int R, int C>
INLINE void product_kernel(const f32* a, i64 row_step, i64 inner_step, const f32* b, f32* c, i64 width, i64 inner,
                           bool add) {
    Vec sums[R][C];
#pragma GCC unroll 24
    for (int i = 0; i < R * C; i++) sums[i / C][i % C] = add ? load(c + i / C * width + i % C * W, W) : Vec{};
    for (i64 k = 0; k < inner; k++, a += inner_step, b += width)
#pragma GCC unroll 24
        for (int i = 0; i < R * C; i++) sums[i / C][i % C] += a[i / C * row_step] * load(b + i % C * W, W);
#pragma GCC unroll 24
    for (int i = 0; i < R * C; i++) store(c + i / C * width + i % C * W, sums[i / C][i % C], W);
}

template <int C>
INLINE void product_columns(const f32* a, i64 row_step, i64 inner_step, const f32* b, f32* c, i64 rows, i64 width,
                            i64 inner, bool add) {
    i64 row = 0;
    for (; rows - row >= 6; row += 6)
        product_kernel<6, C>(a + row * row_step, row_step, inner_step, b, c + row * width, width, inner, add);
    for (; row < rows; row += 2)
        product_kernel<2, C>(a + row * row_step, row_step, inner_step, b, c + row * width, width, inner, add);
}

// c [rows, width] = a [rows, inner] @ b [inner, width], or += with `add`. a has any steps. width is a multiple of W.
// An odd number of rows is rounded up, so the buffers have room for one more.
void product(const f32* a, i64 row_step, i64 inner_step, const f32* b, f32* c, i64 rows, i64 width, i64 inner,
             bool add) {
    i64 at = 0;
    for (; width - at >= COLUMNS * W; at += COLUMNS * W)
        product_columns<COLUMNS>(a, row_step, inner_step, b + at, c + at, rows, width, inner, add);
    for (; at < width; at += W) product_columns<1>(a, row_step, inner_step, b + at, c + at, rows, width, inner, add);
}

struct Problem {
    i64 queries, keys, key_heads, group, width, value_width;
    const f32 *query, *key, *value;  // [N, H, D], [M, K, D], [M, K, Dv]
    const int32_t *start, *end, *depth;
    i64 window;
    f32 scale, soft_cap;  // a cap of 0 is none

    i64 tiles() const { return (queries * group + LANES - 1) / LANES; }
};

// A matrix whose rows start on a vector's boundary. What pads them stays 0, or is never read.
struct Matrix {
    i64 width;
    std::vector<f32> memory;
    f32* data;
    Matrix(i64 rows, i64 columns) : width((columns + W - 1) / W * W), memory((rows + 1) * width + W) {
        data = (f32*)(((uintptr_t)memory.data() + 4 * W - 1) / (4 * W) * (4 * W));
    }
    f32* operator[](i64 row) { return data + row * width; }
    Vec& at(i64 row, int vector) { return ((Vec*)(*this)[row])[vector]; }
};

// One thread's view of the tile that it is working on.
struct Tile {
    const Problem& p;
    i64 head, lanes, row[LANES];  // a lane's row among the N * H of the queries
    Ints token[VECTORS], depth[VECTORS];
    std::vector<int32_t> seen;
    Matrix queries_t, keys, values, scores, slopes;

    Tile(const Problem& p)
        : p(p), queries_t(p.width, LANES), keys(KEYS, p.width), values(KEYS, p.value_width), scores(KEYS, LANES),
          slopes(KEYS, LANES) {}

    void open(i64 key_head, i64 tile) {
        head = key_head, lanes = std::min<i64>(LANES, p.queries * p.group - tile * LANES);
        i64 shallowest = p.keys;
        for (i64 lane = 0; lane < LANES; lane++) {
            i64 flat = tile * LANES + std::min(lane, lanes - 1), i = flat / p.group;  // spare lanes repeat the last
            row[lane] = (i * p.key_heads + head) * p.group + flat % p.group;
            token[lane / W][lane % W] = i += p.keys - p.queries;
            depth[lane / W][lane % W] = p.depth[i];
            shallowest = std::min<i64>(shallowest, p.depth[i]);
        }
        int32_t first = token[0][0], last = token[VECTORS - 1][W - 1];
        seen.clear();
        for (i64 j = 0; j < p.keys; j++)
            if (p.start[j] <= last && p.end[j] > first && shallowest - p.depth[j] < p.window) seen.push_back(j);
        read_across(p.query, p.width, p.scale, queries_t);
    }

    void read_across(const f32* from, i64 width, f32 factor, Matrix& to) {
        for (i64 lane = 0; lane < LANES; lane++)
            for (i64 d = 0; d < width; d++) to.data[d * LANES + lane] = from[row[lane] * width + d] * factor;
    }
    void read_down(const f32* from, i64 width, f32 factor, Matrix& to) {
        for (i64 lane = 0; lane < lanes; lane++)
            each_vector(width, VECTOR_BODY(at, n) {
                store(to[lane] + at, load(from + row[lane] * width + at, n) * factor, n);
            });
    }
    void write_across(Matrix& from, i64 width, const f32* factors, f32* to) {
        for (i64 lane = 0; lane < lanes; lane++)
            for (i64 d = 0; d < width; d++) to[row[lane] * width + d] = from.data[d * LANES + lane] * factors[lane];
    }
    i64 place(i64 number) { return seen[number] * p.key_heads + head; }

    // Fetches the next keys and values, and fills `scores` [n, LANES], with -inf where a key is hidden. Returns n.
    i64 score(i64 first) {
        i64 count = std::min<i64>(KEYS, seen.size() - first);
        for (i64 j = 0; j < count; j++) {
            const f32 *key = p.key + place(first + j) * p.width, *value = p.value + place(first + j) * p.value_width;
            each_vector(p.width, VECTOR_BODY(at, n) { store(keys[j] + at, load(key + at, n), n); });
            each_vector(p.value_width, VECTOR_BODY(at, n) { store(values[j] + at, load(value + at, n), n); });
        }
        product(keys.data, keys.width, 1, queries_t.data, scores.data, count, LANES, p.width, false);
        for (i64 j = 0; j < count && p.soft_cap; j++)
            for (int v = 0; v < VECTORS; v++) {
                Vec t = 2 * sigmoid(scores.at(j, v) * (2 / p.soft_cap)) - 1;
                scores.at(j, v) = t * p.soft_cap, slopes.at(j, v) = 1 - t * t;
            }
        for (i64 j = 0; j < count; j++) {
            int32_t key = seen[first + j], start = p.start[key], end = p.end[key];
            if (start <= token[0][0] && token[VECTORS - 1][W - 1] < end && p.window >= p.keys) continue;
            int32_t deepest = p.depth[key] + p.window;
            for (int v = 0; v < VECTORS; v++) {
                // One number is negative if any of the three conditions fails.
                Ints hidden = (token[v] - start) | (end - 1 - token[v]) | (deepest - 1 - depth[v]);
                scores.at(j, v) = hidden < 0 ? splat(-INFINITY) : scores.at(j, v);
            }
        }
        return count;
    }
};

void forward(i64 threads, const Problem& p, const f32* sinks, f32* output, f32* log_total) {
#pragma omp parallel num_threads(threads) if (p.tiles() > 1)
    {
        Tile tile(p);
        Matrix output_t(p.value_width, LANES), state(2, LANES);
        f32 *top = state[0], *mass = state[1];
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < p.tiles() * p.key_heads; task++) {
            tile.open(task / p.tiles(), task % p.tiles());
            for (i64 lane = 0; lane < LANES; lane++) {
                top[lane] = sinks ? sinks[tile.row[lane] % (p.key_heads * p.group)] : -1e30f;
                mass[lane] = sinks ? 1 : 0;
            }
            for (i64 first = 0, count; first < (i64)tile.seen.size(); first += count) {
                count = tile.score(first);
                for (int v = 0; v < VECTORS; v++) {
                    Vec highest = state.at(0, v), added{};
                    for (i64 j = 0; j < count; j++) highest = larger(highest, tile.scores.at(j, v));
                    for (i64 j = 0; j < count; j++)
                        added += tile.scores.at(j, v) = exp_negative(tile.scores.at(j, v) - highest);
                    Vec shrink = exp_negative(state.at(0, v) - highest);
                    state.at(0, v) = highest, state.at(1, v) = state.at(1, v) * shrink + added;
                    for (i64 d = 0; d < p.value_width && first; d++) output_t.at(d, v) *= shrink;
                }
                product(tile.values.data, 1, tile.values.width, tile.scores.data, output_t.data, p.value_width, LANES,
                        count, first > 0);
            }
            for (i64 lane = 0; lane < tile.lanes; lane++) {
                log_total[tile.row[lane]] = top[lane] + std::log(mass[lane]);
                mass[lane] = 1 / mass[lane];
            }
            tile.write_across(output_t, p.value_width, mass, output);
        }
    }
}

// d_key and d_value are [splits, M, K, D]. Each (split, key head) is one thread's, so sums have a fixed order.
// `expected` [N, H] gets each output times its gradient.
void backward(i64 threads, const Problem& p, const f32* output, const f32* log_total, const f32* d_output, i64 splits,
              f32* d_query, f32* d_key, f32* d_value, f32* expected) {
#pragma omp parallel num_threads(threads) if (p.tiles() > 1)
    {
        Tile tile(p);
        Matrix queries(LANES, p.width), d_answers(LANES, p.value_width), d_answers_t(p.value_width, LANES);
        Matrix d_queries_t(p.width, LANES), d_scores(KEYS, LANES), state(3, LANES);
        Matrix d_keys(KEYS, p.width), d_values(KEYS, p.value_width);
        std::fill_n(state[2], LANES, p.scale);
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < splits * p.key_heads; task++)
            for (i64 split = task % splits, number = split; number < p.tiles(); number += splits) {
                tile.open(task / splits, number);
                tile.read_down(p.query, p.width, p.scale, queries);
                tile.read_down(d_output, p.value_width, 1, d_answers);
                tile.read_across(d_output, p.value_width, 1, d_answers_t);
                for (i64 lane = 0; lane < tile.lanes; lane++) {
                    const f32* answer = output + tile.row[lane] * p.value_width;
                    Vec sum{};
                    each_vector(p.value_width,
                                VECTOR_BODY(at, n) { sum += load(answer + at, n) * load(d_answers[lane] + at, n); });
                    state[0][lane] = log_total[tile.row[lane]];
                    state[1][lane] = expected[tile.row[lane]] = total(sum);
                }
                for (i64 first = 0, count; first < (i64)tile.seen.size(); first += count) {
                    count = tile.score(first);
                    product(tile.values.data, tile.values.width, 1, d_answers_t.data, d_scores.data, count, LANES,
                            p.value_width, false);
                    for (i64 j = 0; j < count; j++)
                        for (int v = 0; v < VECTORS; v++) {
                            Vec weight = tile.scores.at(j, v) = exp_negative(tile.scores.at(j, v) - state.at(0, v));
                            Vec d = weight * (d_scores.at(j, v) - state.at(1, v));
                            d_scores.at(j, v) = p.soft_cap ? d * tile.slopes.at(j, v) : d;
                        }
                    product(tile.keys.data, 1, tile.keys.width, d_scores.data, d_queries_t.data, p.width, LANES, count,
                            first > 0);
                    auto add_to_keys = [&](Matrix& by_key, Matrix& by_lane, Matrix& part, i64 width, f32* sums) {
                        product(by_key.data, LANES, 1, by_lane.data, part.data, count, part.width, tile.lanes, false);
                        for (i64 j = 0; j < count; j++) {
                            f32* to = sums + (split * p.keys * p.key_heads + tile.place(first + j)) * width;
                            each_vector(width,
                                        VECTOR_BODY(at, n) { store(to + at, load(to + at, n) + load(part[j] + at, n), n); });
                        }
                    };
                    add_to_keys(tile.scores, d_answers, d_values, p.value_width, d_value);
                    add_to_keys(d_scores, queries, d_keys, p.width, d_key);
                }
                tile.write_across(d_queries_t, p.width, state[2], d_query);
            }
    }
}

}  // namespace

#define PROBLEM                                                                                                   \
    i64 queries, i64 keys, i64 key_heads, i64 group, i64 width, i64 value_width, const T *query, const T *key,    \
        const T *value, const int32_t *ranges, i64 window, f32 scale, f32 soft_cap
#define AS_PROBLEM \
    {queries, keys, key_heads, group, width, value_width, query, key, value, ranges, ranges + keys, ranges + 2 * keys, \
     window, scale, soft_cap}

template <class T>
void attention(i64 threads, PROBLEM, const f32* sinks, f32* output, f32* log_total) {
    forward(threads, AS_PROBLEM, sinks, output, log_total);
}

template <class T>
void attention_backward(i64 threads, PROBLEM, const f32* output, const f32* log_total, const f32* d_output, i64 splits,
                        f32* d_query, f32* d_key, f32* d_value, f32* expected) {
    backward(threads, AS_PROBLEM, output, log_total, d_output, splits, d_query, d_key, d_value, expected);
}

EXPORT(attention, f32)
EXPORT(attention_backward, f32)
