// Attention under a range mask, tile by tile, with the softmax taken on the way.
//
// A tile is LANES queries of one key head: the G query heads of a token lie side by side. Queries run along the
// vectors, so the softmax needs no sum across lanes, and the keys may be any list: just those that the tile sees.
#include "vectors.hpp"

namespace {

constexpr int ROWS = 6, COLUMNS = W == 8 ? 2 : 4;  // a patch of so many vectors fills the registers
constexpr int VECTORS = W == 16 ? 4 : 48 / W, LANES = VECTORS * W, KEYS = 96;

template <int R, int C, class Left, class Result>
INLINE void product_patch(Left a, const f32* b, i64 width, Result c, i64 row, i64 column, i64 inner, bool add,
                          const f32* const* soon) {
    Vec sums[R][C];
#define EACH_SUM UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < C; j++)
    EACH_SUM sums[i][j] = Vec{};
    auto step = [&](i64 k) __attribute__((always_inline)) {
        add_outer_product(sums, [&](int i) { return a(row + i, k); }, b + k * width + column);
    };
    i64 k = 0;
    for (int i = 0; soon && i < R && k + 8 <= inner; i++) {
        const f32* line = soon[row + i];
#pragma GCC unroll 1
        for (i64 stop = k + 8; k < stop; k += 2, line += LINE) __builtin_prefetch(line), step(k), step(k + 1);
    }
#pragma GCC unroll 2
    for (; k < inner; k++) step(k);
    EACH_SUM {
        f32* to = c(row + i) + column + j * W;
        store(to, add ? sums[i][j] + load(to, W) : sums[i][j], W);
    }
}

INLINE i64 padded(i64 width) { return parts(width, LINE) * LINE; }

struct Problem {
    i64 queries, keys, key_heads, group, width, value_width;
    const f32 *query, *key, *value;  // [N, H, D], [M, K, D], [M, K, Dv]
    const int32_t *start, *end, *depth;
    i64 window;
    f32 scale, soft_cap;  // a cap of 0 is none

    i64 tiles() const { return parts(queries * group, LANES); }
    // Among the N * H of the queries. Spare lanes repeat the last.
    i64 row(i64 key_head, i64 tile, i64 lane) const {
        uint32_t flat = std::min(tile * LANES + lane, queries * group - 1), size = group;
        return (flat / size * key_heads + key_head) * group + flat % size;
    }
};

// A matrix whose rows start on a vector's boundary. What pads them stays 0, or is never read.
struct Matrix {
    i64 width;
    std::vector<f32> memory;
    f32* data;
    Matrix(i64 rows, i64 columns) : width(padded(columns)), memory(rows * width + W) {
        data = (f32*)(((uintptr_t)memory.data() + 4 * W - 1) / (4 * W) * (4 * W));
    }
    f32* operator[](i64 row) { return data + row * width; }
    Vec& at(i64 row, int vector) { return ((Vec*)(*this)[row])[vector]; }
    Vec (*vectors())[VECTORS] { return (Vec(*)[VECTORS])data; }  // of a matrix that is LANES wide
    auto rows() { return [data = data, width = width](i64 row) { return data + row * width; }; }
};

// An array with a row for each query and head.
struct ByQuery {
    const f32* data;
    i64 width;
};

// One thread's view of the tile that it is working on.
struct Tile {
    const Problem& p;
    std::vector<ByQuery> arrays;  // those that a tile reads or writes
    i64 head, lanes, row[LANES], next_row[LANES], fetched;
    Ints token[VECTORS], depth[VECTORS];
    std::vector<int32_t> seen;
    const f32 *keys[KEYS + ROWS] = {}, *values[KEYS + ROWS] = {};  // the spare ones are only ever fetched
    Matrix queries_t, scores, slopes;

    Tile(const Problem& p, std::vector<ByQuery> arrays)
        : p(p), arrays(arrays), queries_t(p.width, LANES), scores(KEYS, LANES), slopes(KEYS, LANES) {}

    void open(i64 key_head, i64 tile, i64 next_tile) {
        head = key_head, lanes = std::min<i64>(LANES, p.queries * p.group - tile * LANES), fetched = 0;
        int32_t shallowest = p.keys;
        for (i64 lane = 0; lane < LANES; lane++) {
            row[lane] = p.row(head, tile, lane), next_row[lane] = p.row(head, next_tile, lane);
            i64 i = row[lane] / (p.key_heads * p.group) + p.keys - p.queries;
            token[lane / W][lane % W] = i, depth[lane / W][lane % W] = p.depth[i];
            shallowest = std::min(shallowest, p.depth[i]);
        }
        find_keys(token[0][0], token[VECTORS - 1][W - 1], shallowest - p.window);
        read_across(p.query, p.width, p.scale, queries_t);
    }

    void find_keys(int32_t first, int32_t last, int32_t too_shallow) {
        auto sees = [&](i64 j) { return (p.start[j] <= last) & (p.end[j] > first) & (p.depth[j] > too_shallow); };
        seen.clear();
        for (i64 from = 0; from < p.keys; from += 64) {
            i64 to = std::min(from + 64, p.keys);
            int any = 0;  // this loop is vectorised, and most keys belong to other branches
            for (i64 j = from; j < to; j++) any |= sees(j);
            for (i64 j = from; j < to && any; j++)
                if (sees(j)) seen.push_back(j);
        }
    }

    // A tile of a short branch would wait for its rows about as long as it computes.
    void fetch_for_next_tile() {
        for (i64 stop = std::min<i64>(LANES, fetched + 4 / arrays.size()); fetched < stop; fetched++)
            for (auto [data, width] : arrays)
                for (i64 at = 0; at < width; at += LINE) fetch_line(data + next_row[fetched] * width + at);
    }

    // c(row) = the sum over k of a(row, k) * b[k], or += with `add`. Rows of c are as wide as those of b.
    // The start of soon[row] is fetched while that row is computed.
    template <class Left, class Result>
    __attribute__((noinline)) void product(Left a, Matrix& b, Result c, i64 rows, i64 inner, bool add,
                                           const f32* const* soon = nullptr) {
        auto columns = [&](auto vectors, i64 at) __attribute__((always_inline)) {
            i64 row = 0;
            for (; rows - row >= ROWS; row += ROWS, fetch_for_next_tile())
                product_patch<ROWS, vectors>(a, b.data, b.width, c, row, at, inner, add, soon);
            if (rows - row >= 4) product_patch<4, vectors>(a, b.data, b.width, c, row, at, inner, add, soon), row += 4;
            if (rows - row >= 2) product_patch<2, vectors>(a, b.data, b.width, c, row, at, inner, add, soon), row += 2;
            if (row < rows) product_patch<1, vectors>(a, b.data, b.width, c, row, at, inner, add, soon);
        };
        i64 at = 0;
        for (; b.width - at >= COLUMNS * W; at += COLUMNS * W) columns(std::integral_constant<int, COLUMNS>(), at);
        for (; at < b.width; at += W) columns(std::integral_constant<int, 1>(), at);
    }
    // Some rows as a product's left factor, and their transpose.
    static auto along(const f32* const* rows) { return [rows](i64 j, i64 d) { return rows[j][d]; }; }
    static auto across(const f32* const* rows) { return [rows](i64 d, i64 j) { return rows[j][d]; }; }

    void read_across(const f32* from, i64 width, f32 factor, Matrix& to) {
        for (int v = 0; v < VECTORS; v++)
            each_vector(width, VECTOR_BODY(at, n) {
                Vec square[W];
                UNROLLED for (int i = 0; i < W; i++) square[i] = load(from + row[v * W + i] * width + at, n);
                transpose(square);
                for (i64 d = 0; d < n; d++) to.at(at + d, v) = square[d] * factor;
            });
    }
    void read_down(const f32* from, i64 width, f32 factor, Matrix& to) {
        for (i64 lane = 0; lane < lanes; lane++)
            each_vector(width, VECTOR_BODY(at, n) {
                store(to[lane] + at, load(from + row[lane] * width + at, n) * factor, n);
            });
    }
    void write_across(Matrix& from, i64 width, const f32* factors, f32* to) {
        for (int v = 0; v < VECTORS; v++)
            each_vector(width, VECTOR_BODY(at, n) {
                Vec square[W] = {};
                for (i64 d = 0; d < n; d++) square[d] = from.at(at + d, v) * load(factors + v * W, W);
                transpose(square);
                UNROLLED for (int i = 0; i < W; i++)
                    if (v * W + i < lanes) store(to + row[v * W + i] * width + at, square[i], n);
            });
    }
    i64 place(i64 number) { return seen[number] * p.key_heads + head; }

    // Points at the next keys and values, and fills `scores` [n, LANES], with -inf where a key is hidden. Returns n.
    i64 score(i64 first) {
        i64 count = std::min<i64>(KEYS, seen.size() - first);
        for (i64 j = 0; j < count; j++)
            keys[j] = p.key + place(first + j) * p.width, values[j] = p.value + place(first + j) * p.value_width;
        product(along(keys), queries_t, scores.rows(), count, p.width, false, keys + ROWS);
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

#define EACH_SCORE for (i64 j = 0; j < count; j++) UNROLLED for (int v = 0; v < VECTORS; v++)

void forward(i64 threads, const Problem& p, const f32* sinks, f32* output, f32* log_total) {
#pragma omp parallel num_threads(threads) if (p.tiles() > 1)
    {
        Tile tile(p, {{p.query, p.width}, {output, p.value_width}});
        Matrix output_t(p.value_width, LANES), state(2, LANES);
        f32 *top = state[0], *mass = state[1];
        i64 tasks = p.tiles() * p.key_heads;
#pragma omp for schedule(dynamic, parts(tasks, 24 * threads))
        for (i64 task = 0; task < tasks; task++) {
            tile.open(task / p.tiles(), task % p.tiles(), (task + 1) % p.tiles());
            for (i64 lane = 0; lane < LANES; lane++) {
                top[lane] = sinks ? sinks[tile.row[lane] % (p.key_heads * p.group)] : -1e30f;
                mass[lane] = sinks ? 1 : 0;
            }
            for (i64 first = 0, count; first < (i64)tile.seen.size(); first += count) {
                count = tile.score(first);
                Vec highest[VECTORS], added[VECTORS] = {}, shrink[VECTORS];
                Vec(*scores)[VECTORS] = tile.scores.vectors(), (*sums)[VECTORS] = output_t.vectors();
                for (int v = 0; v < VECTORS; v++) highest[v] = state.at(0, v);
                EACH_SCORE highest[v] = larger(highest[v], scores[j][v]);
                EACH_SCORE added[v] += scores[j][v] = exp_negative(scores[j][v] - highest[v]);
                for (int v = 0; v < VECTORS; v++) {
                    shrink[v] = exp_negative(state.at(0, v) - highest[v]);
                    state.at(0, v) = highest[v], state.at(1, v) = state.at(1, v) * shrink[v] + added[v];
                }
                for (i64 d = 0, width = first ? p.value_width : 0; d < width; d++)
                    UNROLLED for (int v = 0; v < VECTORS; v++) sums[d][v] *= shrink[v];
                tile.product(Tile::across(tile.values), tile.scores, output_t.rows(), p.value_width, count, first > 0);
            }
            for (i64 lane = 0; lane < tile.lanes; lane++) {
                log_total[tile.row[lane]] = top[lane] + std::log(mass[lane]);
                mass[lane] = 1 / mass[lane];
            }
            tile.write_across(output_t, p.value_width, mass, output);
        }
    }
}

// d_key and d_value are [splits, M, K, padded(D)]. Each (split, key head) is one thread's, so sums have a fixed
// order. `expected` [N, H] gets each output times its gradient.
void backward(i64 threads, const Problem& p, const f32* output, const f32* log_total, const f32* d_output, i64 splits,
              f32* d_query, f32* d_key, f32* d_value, f32* expected) {
#pragma omp parallel num_threads(threads) if (p.tiles() > 1)
    {
        Tile tile(p, {{p.query, p.width}, {output, p.value_width}, {d_output, p.value_width}, {d_query, p.width}});
        Matrix queries(LANES, p.width), d_answers(LANES, p.value_width), d_answers_t(p.value_width, LANES);
        Matrix d_queries_t(p.width, LANES), d_scores(KEYS, LANES), state(3, LANES);
        std::fill_n(state[2], LANES, p.scale);
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < splits * p.key_heads; task++)
            for (i64 split = task % splits, number = split; number < p.tiles(); number += splits) {
                tile.open(task / splits, number, number + splits);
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
                    tile.product(Tile::along(tile.values), d_answers_t, d_scores.rows(), count, p.value_width, false,
                                 tile.values + ROWS);
                    Vec(*weights)[VECTORS] = tile.scores.vectors(), (*d)[VECTORS] = d_scores.vectors();
                    Vec(*by_lane)[VECTORS] = state.vectors();
                    EACH_SCORE {
                        weights[j][v] = exp_negative(weights[j][v] - by_lane[0][v]);
                        d[j][v] = weights[j][v] * (d[j][v] - by_lane[1][v]);
                    }
                    if (p.soft_cap) EACH_SCORE d[j][v] *= tile.slopes.at(j, v);
                    tile.product(Tile::across(tile.keys), d_scores, d_queries_t.rows(), p.width, count, first > 0);
                    auto add_to_keys = [&](Matrix& by_key, Matrix& by_query, f32* sums) {
                        f32* rows[KEYS];
                        for (i64 j = 0; j < count; j++)
                            rows[j] = sums + (split * p.keys * p.key_heads + tile.place(first + j)) * by_query.width;
                        tile.product([a = by_key.data](i64 j, i64 lane) { return a[j * LANES + lane]; }, by_query,
                                     [&](i64 j) { return rows[j]; }, count, tile.lanes, true, rows);
                    };
                    add_to_keys(tile.scores, d_answers, d_value);
                    add_to_keys(d_scores, queries, d_key);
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
