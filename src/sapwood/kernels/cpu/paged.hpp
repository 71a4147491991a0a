// Attention of a few new tokens over keys and values that lie in pages. See kernels/pages.py for the layout.
// A query's result does not depend on which other queries are computed with it.
#pragma once
#include <array>

#include "vectors.hpp"

constexpr int PAGE = 16;
// So many queries by so many vectors of sums fill the registers.
constexpr int MOST_QUERIES = 6, SUM_VECTORS = W == 16 ? 4 : 2, KEY_BLOCK = SUM_VECTORS * W;

struct Spans {
    i64 count;
    const i64 *first_token, *length, *first_page, *pages;
};

template <class T>
struct PagedLayer {
    T *keys, *values;
    i64 heads, key_heads, width, value_width;
    i64 window;      // 0 for none
    float scale;
    float soft_cap;  // 0 for none
    const f32* sinks;

    T* key_page(i64 page, i64 head) const { return keys + (page * key_heads + head) * width * PAGE; }
    T* value_page(i64 page, i64 head) const { return values + (page * key_heads + head) * PAGE * value_width; }
};

// Some queries of one span that share a key head. Those of a span are numbered token by token.
struct QueryTile {
    i64 span, key_head, first, count;
};

// The tiles of all spans, and a measure of the work before each.
struct QueryTiles {
    std::vector<QueryTile> tiles;
    std::vector<i64> work_before{0};

    QueryTiles(const Spans& spans, i64 heads, i64 key_heads) {
        for (i64 span = 0; span < spans.count; span++) {
            i64 tokens = spans.first_token[span + 1] - spans.first_token[span], group = heads / key_heads;
            i64 queries = tokens * group, count = parts(queries, MOST_QUERIES);
            for (i64 key_head = 0; key_head < key_heads; key_head++)
                for (i64 tile = 0; tile < count; tile++) {
                    i64 first = queries * tile / count, last = queries * (tile + 1) / count;
                    tiles.push_back({span, key_head, first, last - first});
                    i64 keys = spans.length[span] - tokens + parts(last, group);
                    work_before.push_back(work_before.back() + (last - first + 1) * (keys + KEY_BLOCK));
                }
        }
    }
    // Where the thread's share starts, inside a parallel region.
    i64 start_of(i64 thread) const {
        i64 work = work_before.back() * thread / omp_get_num_threads();
        return std::lower_bound(work_before.begin(), work_before.end(), work) - work_before.begin();
    }
};

// Turns the scores of the keys [from, to) into weights, and all others in [begin, end) into 0. Returns their total.
static inline float exponentiate(f32* scores, i64 begin, i64 from, i64 to, i64 end, float soft_cap, const f32* sink) {
    if (soft_cap)
        for (i64 at = begin; at < end; at += W)
            store(scores + at, soft_cap * (2 * sigmoid(load(scores + at, W) * (2 / soft_cap)) - 1), W);
    std::fill(scores + begin, scores + from, -INFINITY);
    std::fill(scores + to, scores + end, -INFINITY);
    Vec tops = splat(sink ? *sink : -INFINITY), sums{};
    for (i64 at = begin; at < end; at += W) tops = larger(tops, load(scores + at, W));
    float top = tops[0];
    for (int lane = 1; lane < W; lane++) top = std::max(top, tops[lane]);
    for (i64 at = begin; at < end; at += W) {
        Vec weights = exp_negative(load(scores + at, W) - top);
        store(scores + at, weights, W);
        sums += weights;
    }
    return total(sums) + (sink ? std::exp(*sink - top) : 0);
}

// `queries` is [tokens, heads, width] with `stride` between tokens, and `output` [tokens, heads, value_width].
// While it reads keys it fetches their values, and while it reads values it fetches the keys of the `next` tile.
template <class T, int Q>
void attend_tile(const PagedLayer<T>& layer, const Spans& spans, QueryTile tile, QueryTile next, const f32* queries,
                 i64 stride, f32* output) {
    const i64* pages = spans.pages + spans.first_page[tile.span];
    i64 group = layer.heads / layer.key_heads, token[Q], head[Q], from[Q], to[Q];
    const f32* query[Q];
    for (int i = 0; i < Q; i++) {
        token[i] = spans.first_token[tile.span] + (tile.first + i) / group;
        head[i] = tile.key_head * group + (tile.first + i) % group;
        to[i] = spans.length[tile.span] - (spans.first_token[tile.span + 1] - token[i]) + 1;
        from[i] = layer.window ? std::max<i64>(0, to[i] - layer.window) : 0;
        query[i] = queries + token[i] * stride + head[i] * layer.width;
    }
    i64 begin = from[0] / KEY_BLOCK * KEY_BLOCK, end = parts(to[Q - 1], KEY_BLOCK) * KEY_BLOCK;
    i64 last_page = (to[Q - 1] - 1) / PAGE;
    static thread_local std::vector<f32> room;
    if ((i64)room.size() < Q * end) room.resize(2 * Q * end);
    f32* scores = room.data();

    Vec sums[Q][SUM_VECTORS];
#define EACH_SUM UNROLLED for (int i = 0; i < Q; i++) UNROLLED for (int j = 0; j < SUM_VECTORS; j++)
    for (i64 first = begin; first < end; first += KEY_BLOCK) {
        const T *keys[SUM_VECTORS], *values[SUM_VECTORS];
        UNROLLED for (int j = 0; j < SUM_VECTORS; j++) {
            i64 key = first + j * W, page = pages[std::min(key / PAGE, last_page)];
            keys[j] = layer.key_page(page, tile.key_head) + key % PAGE;
            values[j] = layer.value_page(page, tile.key_head);
        }
        EACH_SUM sums[i][j] = Vec{};
        for (i64 d = 0; d < layer.width; d++) {
            f32 across[KEY_BLOCK];
            UNROLLED for (int j = 0; j < SUM_VECTORS; j++) {
                store(across + j * W, load(keys[j] + d * PAGE, W), W);
                if (j * W % PAGE == 0) fetch_line(values[j] + d * PAGE);
            }
            add_outer_product<f32>(sums, [&](int i) { return query[i] + d; }, across);
        }
        EACH_SUM store(scores + i * end + first + j * W, sums[i][j] * layer.scale, W);
    }

    float totals[Q];
    for (int i = 0; i < Q; i++) {
        const f32* sink = layer.sinks ? layer.sinks + head[i] : nullptr;
        totals[i] = exponentiate(scores + i * end, begin, from[i], to[i], end, layer.soft_cap, sink);
    }

    const i64* next_pages = spans.pages + spans.first_page[next.span];
    i64 next_last_page = (spans.length[next.span] - 1) / PAGE;
    auto mix_values = [&](i64 column, i64 columns) __attribute__((always_inline)) {
        auto lanes = [&](int j) { return std::clamp<i64>(columns - j * W, 0, W); };
        EACH_SUM sums[i][j] = Vec{};
        for (i64 key = from[0]; key < to[Q - 1];) {
            const T* value = layer.value_page(pages[key / PAGE], tile.key_head) + key % PAGE * layer.value_width;
            const T* ahead = layer.key_page(next_pages[std::min(key / PAGE, next_last_page)], next.key_head);
            value += column, ahead += column * PAGE;
            for (i64 stop = std::min(to[Q - 1], (key / PAGE + 1) * PAGE); key < stop; key++) {
                f32 across[KEY_BLOCK];
                UNROLLED for (int j = 0; j < SUM_VECTORS; j++) store(across + j * W, load(value + j * W, lanes(j)), W);
                add_outer_product<f32>(sums, [&](int i) { return scores + i * end + key; }, across);
                UNROLLED for (size_t at = 0; at < KEY_BLOCK; at += 4 * LINE / sizeof(T)) fetch_line(ahead + at);
                value += layer.value_width, ahead += KEY_BLOCK;
            }
        }
        EACH_SUM {
            f32* place = output + (token[i] * layer.heads + head[i]) * layer.value_width + column + j * W;
            store(place, sums[i][j] / totals[i], lanes(j));
        }
    };
    i64 column = 0;
    for (; column + KEY_BLOCK <= layer.value_width; column += KEY_BLOCK) mix_values(column, KEY_BLOCK);
    if (column < layer.value_width) mix_values(column, layer.value_width - column);
#undef EACH_SUM
}

template <class T, int... Q>
constexpr auto attention_tiles(std::integer_sequence<int, Q...>) {
    return std::array{&attend_tile<T, Q + 1>...};
}

// This thread's share, inside a parallel region. It calls done(token, head) when that part of `output` is there.
template <class T, class Done>
void attend(const PagedLayer<T>& layer, const Spans& spans, const QueryTiles& all, const f32* queries, i64 stride,
            f32* output, Done done) {
    static constexpr auto functions = attention_tiles<T>(std::make_integer_sequence<int, MOST_QUERIES>());
    i64 group = layer.heads / layer.key_heads, last = all.start_of(omp_get_thread_num() + 1);
    for (i64 at = all.start_of(omp_get_thread_num()); at < last; at++) {
        QueryTile tile = all.tiles[at], next = all.tiles[std::min(at + 1, last - 1)];
        functions[tile.count - 1](layer, spans, tile, next, queries, stride, output);
        for (i64 query = tile.first; query < tile.first + tile.count; query++)
            done(spans.first_token[tile.span] + query / group, tile.key_head * group + query % group);
    }
}
