// Attention under a range mask, tile by tile, with the softmax taken on the way.
//
// A tile is LANES queries of one key head: the G query heads of a token lie side by side. Queries run along the
// vectors, so the softmax needs no sum across lanes, and the keys may be any list: just those that the tile sees.
// In bf16, weights and their gradients are rounded as they enter a product. Sums and the softmax are in fp32.
#include "vectors.hpp"

namespace {

constexpr int ROWS = 6, COLUMNS = W == 8 ? 2 : 4;  // a patch of so many vectors fills the registers
constexpr int VECTORS = W == 16 ? 4 : 48 / W, LANES = VECTORS * W, KEYS = 96;

template <class T, int R, int C, class Left, class Result, class Soon>
INLINE void product_patch(Left a, const f32* b, i64 width, Result c, i64 row, i64 column, i64 inner, f32 factor,
                          bool add, const Soon* const* soon) {
    Vec sums[R][C];
#define EACH_SUM UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < C; j++)
    EACH_SUM sums[i][j] = Vec{};
    auto step = [&](i64 k) __attribute__((always_inline)) {
        add_outer_product<T>(sums, [&](int i) { return a(row + i, k); }, b + k * width + column);
    };
    i64 k = 0;
    for (int i = 0; soon && i < R && k + 8 / PER_WORD<T> <= inner; i++) {
        const Soon* line = soon[row + i];
#pragma GCC unroll 1
        for (i64 stop = k + 8 / PER_WORD<T>; k < stop; line += LINE) {
            __builtin_prefetch(line), step(k++);
            if (PER_WORD<T> == 1) step(k++);
        }
    }
#pragma GCC unroll 2
    for (; k < inner; k++) step(k);
    EACH_SUM {
        f32* to = c(row + i) + column + j * W;
        if (sizeof(T) == 2) sums[i][j] *= factor;
        store(to, add ? sums[i][j] + load(to, W) : sums[i][j], W);
    }
}

INLINE i64 padded(i64 width) { return parts(width, LINE) * LINE; }

template <class T>
struct Problem {
    i64 queries, keys, key_heads, group, width, value_width;
    const T *query, *key, *value;  // [N, H, D], [M, K, D], [M, K, Dv]; rows are whole words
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
template <class T>
struct ByQuery {
    const T* data;
    i64 width;
};

// One thread's view of the tile that it is working on.
template <class T>
struct Tile {
    static constexpr int PER = PER_WORD<T>;
    const Problem<T>& p;
    std::vector<ByQuery<T>> arrays;  // those that a tile reads or writes
    i64 head, lanes, row[LANES], next_row[LANES], fetched;
    Ints token[VECTORS], depth[VECTORS];
    std::vector<int32_t> seen;
    const T *keys[KEYS + ROWS] = {}, *values[KEYS + ROWS] = {};  // the spare ones are only ever fetched
    Matrix queries_t{p.width / PER, LANES}, scores{KEYS, LANES}, slopes{KEYS, LANES};
    Matrix paired_rows{KEYS / 2 * (PER - 1), std::max(p.width, p.value_width)}, rounded{KEYS / 2 * (PER - 1), LANES};

    Tile(const Problem<T>& p, std::vector<ByQuery<T>> arrays) : p(p), arrays(arrays) {}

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
                for (i64 at = 0; at < width; at += LINE * PER) fetch_line(data + next_row[fetched] * width + at);
    }

    // c(row) = the sum over words k of a(row, k) * b[k], or += with `add`. Rows of c are as wide as those of b.
    // The start of soon[row] is fetched while that row is computed.
    // `factor` is one that the reading of b was given: fp32 took it there, and bf16, which would round, takes it here.
    template <class Left, class Result, class Soon = f32>
    __attribute__((noinline)) void product(Left a, Matrix& b, Result c, i64 rows, i64 inner, f32 factor, bool add,
                                           const Soon* const* soon = nullptr) {
        auto columns = [&](auto vectors, i64 at) __attribute__((always_inline)) {
#define PATCH(R) product_patch<T, R, vectors>(a, b.data, b.width, c, row, at, inner, factor, add, soon), row += R
            i64 row = 0;
            while (rows - row >= ROWS) PATCH(ROWS), fetch_for_next_tile();
            if (rows - row >= 4) PATCH(4);
            if (rows - row >= 2) PATCH(2);
            if (row < rows) PATCH(1);
        };
        i64 at = 0;
        for (; b.width - at >= COLUMNS * W; at += COLUMNS * W) columns(std::integral_constant<int, COLUMNS>(), at);
        for (; at < b.width; at += W) columns(std::integral_constant<int, 1>(), at);
    }

    // [count, LANES]: each of the rows times each query's row of `by_query_t`.
    void match(const T* const* rows, i64 count, i64 width, Matrix& by_query_t, f32 factor, Matrix& to) {
        auto along = [rows](i64 j, i64 k) { return rows[j] + k * PER; };
        product(along, by_query_t, to.rows(), count, width / PER, factor, false, rows + ROWS);
    }

    // [width, LANES]: for each query, the sum of the rows under its `weights` [count, LANES].
    void weigh(const T* const* rows, i64 count, i64 width, Matrix& weights, Matrix& to, bool add) {
        if constexpr (PER == 1) {
            product([rows](i64 d, i64 j) { return rows[j] + d; }, weights, to.rows(), width, count, 1, add);
        } else {
            for (i64 j = 0; j < count; j += 2) {
                const T *above = rows[j], *below = j + 1 < count ? rows[j + 1] : nullptr;
                f32 *pairs = paired_rows[j / 2], *pulls = rounded[j / 2], *given = weights[j];
                each_vector(width, VECTOR_BODY(at, n) {
                    store(pairs + at, words_down(above + at, below ? below + at : below, n), W);
                });
                UNROLLED for (int at = 0; at < LANES; at += W)
                    store(pulls + at, words_down(load(given + at, W), below ? load(given + LANES + at, W) : Vec{}), W);
            }
            auto across = [row = paired_rows.rows()](i64 d, i64 k) { return row(k) + d; };
            product(across, rounded, to.rows(), width, parts(count, 2), 1, add);
        }
    }

    // Adds to each of the `sums` the queries' rows of `by_query`, under that key's `weights` [count, LANES].
    void spread(Matrix& weights, i64 count, Matrix& by_query, f32 factor, f32* const* sums) {
        const f32* given = weights.data;
        T* factors = (T*)(PER == 1 ? weights : rounded).data;
        for (i64 at = 0; PER == 2 && at < count * LANES; at += W) store(factors + at, load(given + at, W), W);
        product([factors](i64 j, i64 k) { return factors + j * LANES + k * PER; }, by_query,
                [sums](i64 j) { return sums[j]; }, count, parts(lanes, PER), factor, true, sums);
    }

    // The tile's rows of an array, as words [width / PER, LANES].
    void read_across(const T* from, i64 width, f32 factor, Matrix& to) {
        for (int v = 0; v < VECTORS; v++)
            each_vector(width / PER, VECTOR_BODY(at, n) {
                Vec square[W];
                UNROLLED for (int i = 0; i < W; i++)
                    square[i] = words_along(from + row[v * W + i] * width + at * PER, n * PER);
                transpose(square);
                for (i64 d = 0; d < n; d++) to.at(at + d, v) = PER == 1 ? square[d] * factor : square[d];
            });
    }
    // And as words [lanes / PER, width].
    void read_down(const T* from, i64 width, f32 factor, Matrix& to) {
        for (i64 lane = 0; lane < lanes; lane += PER)
            each_vector(width, VECTOR_BODY(at, n) {
                const T* below = lane + 1 < lanes ? from + row[lane + 1] * width + at : nullptr;
                Vec words = words_down(from + row[lane] * width + at, below, n);
                store(to[lane / PER] + at, PER == 1 ? words * factor : words, n);
            });
    }
    void write_across(Matrix& from, i64 width, const f32* factors, T* to) {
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
        match(keys, count, p.width, queries_t, p.scale, scores);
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

template <class T>
void forward(i64 threads, const Problem<T>& p, const f32* sinks, T* output, f32* log_total) {
#pragma omp parallel num_threads(threads) if (p.tiles() > 1)
    {
        Tile<T> tile(p, {{p.query, p.width}, {output, p.value_width}});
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
                tile.weigh(tile.values, count, p.value_width, tile.scores, output_t, first > 0);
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
template <class T>
void backward(i64 threads, const Problem<T>& p, const T* output, const f32* log_total, const T* d_output, i64 splits,
              T* d_query, f32* d_key, f32* d_value, f32* expected) {
#pragma omp parallel num_threads(threads) if (p.tiles() > 1)
    {
        Tile<T> tile(p, {{p.query, p.width}, {output, p.value_width}, {d_output, p.value_width}, {d_query, p.width}});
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
                for (i64 lane = 0; lane < LANES; lane++) {  // a spare lane may share a word with the last
                    i64 place = tile.row[lane] * p.value_width;
                    Vec sum{};
                    each_vector(p.value_width, VECTOR_BODY(at, n) {
                        sum += load(output + place + at, n) * load(d_output + place + at, n);
                    });
                    state[0][lane] = log_total[tile.row[lane]];
                    state[1][lane] = expected[tile.row[lane]] = total(sum);
                }
                for (i64 first = 0, count; first < (i64)tile.seen.size(); first += count) {
                    count = tile.score(first);
                    tile.match(tile.values, count, p.value_width, d_answers_t, 1, d_scores);
                    Vec(*weights)[VECTORS] = tile.scores.vectors(), (*d)[VECTORS] = d_scores.vectors();
                    Vec(*by_lane)[VECTORS] = state.vectors();
                    EACH_SCORE {
                        weights[j][v] = exp_negative(weights[j][v] - by_lane[0][v]);
                        d[j][v] = weights[j][v] * (d[j][v] - by_lane[1][v]);
                    }
                    if (p.soft_cap) EACH_SCORE d[j][v] *= tile.slopes.at(j, v);
                    tile.weigh(tile.keys, count, p.width, d_scores, d_queries_t, first > 0);
                    auto add_to_keys = [&](Matrix& by_key, Matrix& by_query, f32 factor, f32* sums) {
                        f32* rows[KEYS];
                        for (i64 j = 0; j < count; j++)
                            rows[j] = sums + (split * p.keys * p.key_heads + tile.place(first + j)) * by_query.width;
                        tile.spread(by_key, count, by_query, factor, rows);
                    };
                    add_to_keys(tile.scores, d_answers, 1, d_value);
                    add_to_keys(d_scores, queries, p.scale, d_key);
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
void attention(i64 threads, PROBLEM, const f32* sinks, T* output, f32* log_total) {
    forward<T>(threads, AS_PROBLEM, sinks, output, log_total);
}

template <class T>
void attention_backward(i64 threads, PROBLEM, const T* output, const f32* log_total, const T* d_output, i64 splits,
                        T* d_query, f32* d_key, f32* d_value, f32* expected) {
    backward<T>(threads, AS_PROBLEM, output, log_total, d_output, splits, d_query, d_key, d_value, expected);
}

EXPORT(attention, f32)
EXPORT(attention_backward, f32)
#ifdef BF16_PRODUCTS
EXPORT(attention, bf16)
EXPORT(attention_backward, bf16)
#endif
