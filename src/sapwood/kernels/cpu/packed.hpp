// Matrix products with few rows, by a weight that stays the same for many of them.
//
// Such a product reads each weight once and does little with it, so memory sets its pace. The weight is therefore
// packed once, in the order in which it is read. A row's sums do not depend on the other rows, or on the threads.
#pragma once
#include <array>
#include <type_traits>

#include "vectors.hpp"

// A packed weight is [panels, words, PANEL]: each panel has two vectors of outputs.
constexpr int PANEL = 2 * W;
// The sums of so many rows fill the registers, and the inputs of so many stay in the second-level cache.
constexpr int MOST_TILE_ROWS = W == 16 ? 12 : 6;
constexpr i64 BLOCK_ROWS = 16 * MOST_TILE_ROWS;

// Where the CPU cannot multiply bf16, the weights still are bf16, to halve what is read. They are widened on the way.
#ifdef BF16_PRODUCTS
template <class T>
using Input = T;
#else
template <class T>
using Input = f32;
#endif

template <class T>
INLINE Vec round_to(Vec v) {
    T rounded[W];
    store(rounded, v, W);
    return load(rounded, W);
}

// Rows of inputs for a product of T. A row that ends within a word is filled up with zero.
template <class T>
struct InputRows {
    i64 stride;
    std::vector<Input<T>> numbers;

    // The extra line keeps rows of a round size out of each other's places in the first-level cache.
    InputRows(i64 rows, i64 width) : stride((parts(width, 2 * LINE) + 1) * 2 * LINE), numbers(rows * stride) {}
    void put(i64 row, i64 at, Vec v, i64 n) { store(&numbers[row * stride + at], round_to<T>(v), n); }
};

template <class T>
struct Packed {
    const f32* words;
    i64 panels, depth;  // the depth is in words

    Packed(const void* words, i64 outputs, i64 inputs)
        : words((const f32*)words), panels(parts(outputs, PANEL)), depth(parts(inputs, PER_WORD<T>)) {}
    const f32* panel(i64 number) const { return words + number * depth * PANEL; }
};

// sums[R][2] = R rows of inputs times one panel. Meanwhile it fetches `step` bytes from `ahead` on for each word.
template <class T, int R>
__attribute__((noinline)) void packed_tile(const Input<T>* x, i64 stride, const f32* panel, i64 depth,
                                           const char* ahead, i64 step, Vec* result) {
    Vec sums[R][2];
    UNROLLED for (int i = 0; i < R; i++) sums[i][0] = sums[i][1] = Vec{};
    for (i64 k = 0; k < depth; k++, x += PER_WORD<T>, panel += PANEL, ahead += step) {
        fetch_line(ahead);
        if (PANEL > LINE && step > 4 * LINE) fetch_line(ahead + 4 * LINE);
        if constexpr (std::is_same_v<Input<T>, T>) {
            add_outer_product<T>(sums, [&](int i) { return x + i * stride; }, panel);
        } else {
            UNROLLED for (int half = 0; half < 2; half++) {
                f32 wide[PANEL];
                UNROLLED for (int j = 0; j < PANEL; j += W) {
                    Bits pairs = (Bits)load(panel + j, W);
                    store(wide + j, (Vec)(half ? pairs & 0xFFFF0000u : pairs << 16), W);
                }
                add_outer_product<f32>(sums, [&](int i) { return x + i * stride + half; }, wide);
            }
        }
    }
    UNROLLED for (int i = 0; i < R; i++) result[2 * i] = sums[i][0], result[2 * i + 1] = sums[i][1];
}

template <class T, int... R>
constexpr auto packed_tiles(std::integer_sequence<int, R...>) {
    return std::array{&packed_tile<T, R + 1>...};
}

// This thread's share of so many tasks, inside a parallel region.
INLINE std::pair<i64, i64> own_share(i64 tasks) {
    i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
    return {tasks * thread / threads, tasks * (thread + 1) / threads};
}

// This thread's share of x @ weight. It calls put(row, panel, first vector, second vector) with the sums.
// `next` is the weight that will be used after this one.
template <class T, class Put>
void multiply(const InputRows<T>& x, i64 rows, Packed<T> weight, Packed<T> next, Put put) {
    static constexpr auto tiles = packed_tiles<T>(std::make_integer_sequence<int, MOST_TILE_ROWS>());
    i64 blocks = parts(rows, BLOCK_ROWS);
    auto [first, last] = own_share(blocks * weight.panels);
    for (i64 task = first; task < last; task++) {
        i64 block = task / weight.panels, panel = task % weight.panels;
        i64 top = rows * block / blocks, height = rows * (block + 1) / blocks - top;
        // All tiles of a panel together fetch the next panel, so that memory never rests.
        const f32* following = task + 1 < last ? weight.panel((panel + 1) % weight.panels)
                                               : next.panel(own_share(blocks * next.panels).first % next.panels);
        i64 count = parts(height, MOST_TILE_ROWS), step = parts(4 * PANEL, count);
        for (i64 tile = 0; tile < count; tile++) {
            i64 row = top + height * tile / count, tall = top + height * (tile + 1) / count - row;
            const char* ahead = (const char*)following + tile * step * weight.depth;
            Vec sums[2 * MOST_TILE_ROWS];
            tiles[tall - 1](&x.numbers[row * x.stride], x.stride, weight.panel(panel), weight.depth, ahead, step, sums);
            for (i64 i = 0; i < tall; i++) put(row + i, panel, sums[2 * i], sums[2 * i + 1]);
        }
    }
}

// For a weight of so many `outputs` in their plain order: calls put(row, column, sums, n) for n columns at a time.
template <class Put>
INLINE auto by_columns(i64 outputs, Put put) {
    return [=](i64 row, i64 panel, Vec first, Vec second) {
        i64 at = panel * PANEL;
        if (at + PANEL <= outputs) return put(row, at, first, W), put(row, at + W, second, W);
        put(row, at, first, std::min<i64>(W, outputs - at));
        if (at + W < outputs) put(row, at + W, second, outputs - at - W);
    };
}
