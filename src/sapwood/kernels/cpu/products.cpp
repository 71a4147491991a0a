// Matrix products with sums in fp32, for the shapes of a transformer's layers.
//
// Their operands come from main memory and are used only a few hundred times, so a product easily spends
// a sixth of its time waiting for them. Here the innermost loop asks, a cache line at a time, for all that will be
// needed next.
// The order of each sum depends on the inner size and the operands' layout alone, not on rows or threads.
#include <atomic>
#include <memory>

#include "vectors.hpp"

#if defined(__x86_64__) && defined(__FMA__)  // elsewhere torch's library may have matrix units, as on Apple's chips
namespace {

// A tile of c fills the registers. A block of b is packed once, into panels as wide as a tile, and with the next
// block it fills the second-level cache. Strips of a then go past it. Depths are in words.
constexpr int TILE_ROWS = W == 16 ? 8 : 6, TILE_VECTORS = W == 16 ? 3 : 2, TILE_COLUMNS = TILE_VECTORS * W;
constexpr i64 BLOCK_SIZE = 576 * 12 * W, TASK_ROWS = 4096, OWN_ROWS = 256;
template <class T>
constexpr i64 BLOCK_DEPTH = sizeof(T) == 4 ? 576 : 768;
// A transposed a is packed too. Its lines lie far apart and evict each other, so fewer are fetched at once.
template <class T>
constexpr i64 PACKED_ROWS = sizeof(T) == 4 ? 48 : 64;
constexpr i64 PACKED_DEPTH = 192;
constexpr int STEPS_PER_FETCH = 4;
constexpr i64 FEWEST_ROWS = 48;  // that repay another thread for packing the block again

// One of its two steps is 1.
template <class T>
struct View {
    const T* data;
    i64 rows, columns, down, across;

    View part(i64 row, i64 column, i64 most_rows, i64 most_columns) const {
        return {data + row * down + column * across, std::min(most_rows, rows - row),
                std::min(most_columns, columns - column), down, across};
    }
    View transposed() const { return {data, columns, rows, across, down}; }
    // The k-th words of n columns, where `across` is 1 or n is.
    Vec words(i64 k, i64 column, i64 n) const {
        const T* from = data + k * PER_WORD<T> * down + column * across;
        return words_down(from, k * PER_WORD<T> + 1 < rows ? from + down : nullptr, n);
    }
};

// The cache lines of a view, to be fetched in equal shares during so many tiles.
struct Fetch {
    const char* run = nullptr;
    i64 at = 0, length = 0, step = 0, left = 0, share = 0;

    Fetch() {}
    template <class T>
    Fetch(View<T> v, i64 tiles) : run((const char*)v.data) {
        if (v.across != 1) v = v.transposed();
        length = v.columns * sizeof(T), step = v.down * sizeof(T);
        left = v.rows * parts(length, 4 * LINE), share = parts(left, tiles);
    }
};
struct Ahead {
    Fetch c, a, b;
};

// Where sums go: into `sums`, or at the inner size's end into `rounded`, if that is there. Either may be added to.
struct Result {
    f32* sums;
    bf16* rounded;
    i64 down;
    bool add_sums, add_rounded;

    Result from(i64 row, i64 column) const {
        i64 at = row * down + column;
        return {sums ? sums + at : sums, rounded ? rounded + at : rounded, down, add_sums, add_rounded};
    }
    template <class T>
    __attribute__((always_inline)) void put(i64 at, Vec v, i64 n) const {
        if (add_sums) v += load(sums + at, n);
        if (sizeof(T) == 4 || !rounded) return store(sums + at, v, n);
        store(rounded + at, add_rounded ? v + load(rounded + at, n) : v, n);
    }
    Fetch lines(i64 rows, i64 columns) const {
        if (rounded && !add_sums) return Fetch(View<bf16>{rounded, rows, columns, down, 1}, 1);
        return Fetch(View<f32>{sums, rows, columns, down, 1}, 1);
    }
};

template <class T, bool Packed>
__attribute__((noinline)) void tile(const T* a, i64 a_down, const f32* panel, i64 depth, const Result& result,
                                    Ahead& ahead) {
    Vec sums[TILE_ROWS][TILE_VECTORS];
#define EACH_SUM UNROLLED for (int i = 0; i < TILE_ROWS; i++) UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
    EACH_SUM sums[i][j] = Vec{};
    auto step = [&]() __attribute__((always_inline)) {
        add_outer_product<T>(sums, [&](int i) { return a + i * (Packed ? PER_WORD<T> : a_down); }, panel);
        a += (Packed ? TILE_ROWS : 1) * PER_WORD<T>, panel += TILE_COLUMNS;
    };
    for (Fetch* fetch : {&ahead.c, &ahead.a, &ahead.b}) {
        i64 lines = std::min({fetch->share, fetch->left, depth / STEPS_PER_FETCH});
        fetch->left -= lines, depth -= lines * STEPS_PER_FETCH;
        for (; lines; lines--) {
            fetch_line(fetch->run + fetch->at);
            if ((fetch->at += 4 * LINE) >= fetch->length) fetch->at = 0, fetch->run += fetch->step;
            UNROLLED for (int i = 0; i < STEPS_PER_FETCH; i++) step();
        }
    }
#pragma GCC unroll 2
    for (; depth; depth--) step();
    Result c = result;
    EACH_SUM c.put<T>(i * c.down + j * W, sums[i][j], W);
}

// Copies a view into panels [columns / WIDTH, words, WIDTH]. Past the view's edge they hold zeros.
template <class T>
void pack_block(View<T> from, f32* panels) {
    constexpr int WIDTH = TILE_COLUMNS;
    i64 depth = parts(from.rows, PER_WORD<T>), whole_columns = from.columns / W * W;
    i64 whole_depth = from.across == 1 ? depth : from.rows / PER_WORD<T> / W * W;
    auto place = [&](i64 k, i64 j) { return panels + (j / WIDTH * depth + k) * WIDTH + j % WIDTH; };
    if (from.across == 1) {
        for (i64 k = 0; k < depth; k++)
            for (i64 first = 0; first < whole_columns; first += WIDTH)
                UNROLLED for (int j = 0; j < WIDTH; j += W)
                    if (first + j < whole_columns) store(place(k, first) + j, from.words(k, first + j, W), W);
    } else {
        for (i64 column = 0; column < whole_columns; column += W)
            for (i64 k = 0; k < whole_depth; k += W) {
                const T* source = from.data + column * from.across + k * PER_WORD<T>;
                Vec square[W];
                UNROLLED for (int i = 0; i < W; i++) square[i] = words_along(source + i * from.across, W * PER_WORD<T>);
                transpose(square);
                UNROLLED for (int i = 0; i < W; i++) store(place(k, column) + i * WIDTH, square[i], W);
            }
    }
    for (i64 column = whole_depth < depth ? 0 : whole_columns; column < parts(from.columns, WIDTH) * WIDTH; column++)
        for (i64 k = column < whole_columns ? whole_depth : 0; k < depth; k++)
            store(place(k, column), column < from.columns ? from.words(k, column, 1) : Vec{}, 1);
}

// Copies a view into strips [PACKED_ROWS / TILE_ROWS, words, TILE_ROWS]. Past the view's edge they hold zeros.
template <class T>
void pack_strips(View<T> from, f32* strips) {
    i64 depth = parts(from.rows, PER_WORD<T>);
    for (i64 k = 0; k < depth; k++, strips += TILE_ROWS) {
        f32 made[PACKED_ROWS<T>];
        const void* words = from.data + k * from.down;
        if (PER_WORD<T> == 2 || from.columns < PACKED_ROWS<T>) {
            UNROLLED for (int i = 0; i < PACKED_ROWS<T>; i += W) {
                i64 n = std::min<i64>(W, from.columns - i);
                store(made + i, n == W ? from.words(k, i, W) : n > 0 ? from.words(k, i, n) : Vec{}, W);
            }
            words = made;
        }
        UNROLLED for (int i = 0; i < PACKED_ROWS<T>; i += TILE_ROWS)
            memcpy(strips + i * depth, (const f32*)words + i, 4 * TILE_ROWS);
    }
}

// Kept from call to call, as fresh pages are dear.
struct alignas(64) Workspace {
    f32 block[BLOCK_SIZE], strip[std::max(PACKED_DEPTH * PACKED_ROWS<bf16>, BLOCK_DEPTH<bf16> * TILE_ROWS)];
    const void* held;  // where the block came from
};
Workspace& workspace() {
    static thread_local std::vector<Workspace> one(1);
    return one[0];
}

// c (+)= strip @ the packed block, which has so many columns.
template <class T>
void strip_times_block(View<T> strip, i64 columns, Result c, Workspace& space, Ahead& ahead) {
    bool packed = strip.across != 1;
    const T* a = strip.data;
    i64 depth = parts(strip.columns, PER_WORD<T>), length = depth * PER_WORD<T>, a_down = strip.down;
    if (packed) {
        pack_strips(strip.transposed(), space.strip);
        a = (T*)space.strip;
    } else if (strip.rows < TILE_ROWS || strip.columns < length || strip.down * sizeof(T) % 4096 == 0) {
        // A short strip is filled up. Rows that lie whole pages apart would share one set of the first-level cache.
        for (i64 i = 0; i < TILE_ROWS; i++) {
            space.strip[(i + 1) * depth - 1] = 0;
            memcpy(space.strip + i * depth, a + std::min(i, strip.rows - 1) * a_down, strip.columns * sizeof(T));
        }
        a = (T*)space.strip, a_down = length;
    }
    auto multiply = packed ? tile<T, true> : tile<T, false>;
    for (i64 row = 0; row < strip.rows; row += TILE_ROWS)
        for (i64 column = 0; column < columns; column += TILE_COLUMNS) {
            Result to = c.from(row, column);
            const f32* panel = space.block + column * depth;
            i64 tall = std::min<i64>(TILE_ROWS, strip.rows - row), wide = std::min<i64>(TILE_COLUMNS, columns - column);
            ahead.c = to.lines(tall, wide);
            if (tall == TILE_ROWS && wide == TILE_COLUMNS) {
                multiply(a + row * length, a_down, panel, depth, to, ahead);
                continue;
            }
            f32 whole[TILE_ROWS][TILE_COLUMNS];
            multiply(a + row * length, a_down, panel, depth, {whole[0], nullptr, TILE_COLUMNS, false, false}, ahead);
            for (i64 i = 0; i < tall; i++)
                each_vector(wide, VECTOR_BODY(at, n) { to.put<T>(i * to.down + at, load(whole[i] + at, W), n); });
        }
}

// c in a grid of tasks, each of which goes through the whole inner size.
template <class T>
struct Grid {
    View<T> a, b;
    i64 strip_rows, depth, strips, panels, tall, wide;

    Grid(View<T> a, View<T> b, i64 threads) : a(a), b(b), strip_rows(a.across == 1 ? TILE_ROWS : PACKED_ROWS<T>) {
        i64 inner = parts(b.rows, PER_WORD<T>), blocks = parts(inner, a.across == 1 ? BLOCK_DEPTH<T> : PACKED_DEPTH);
        i64 words = parts(parts(inner, blocks), W) * W;
        depth = words * PER_WORD<T>;
        strips = parts(a.rows, strip_rows), panels = parts(b.columns, TILE_COLUMNS);
        tall = parts(a.rows, TASK_ROWS), wide = parts(panels, BLOCK_SIZE / words / TILE_COLUMNS);
        // Threads that write side by side fetch each other's cache lines. Rows of their own avoid that, if there are
        // enough to repay each for packing all of b.
        if (a.rows >= OWN_ROWS * threads * (wide < 2 * threads ? 1 : 2)) tall = parts(tall, threads) * threads;
        // Threads get equal numbers of tasks, as square as can be, unless there are so many that one more is little.
        while (tasks() % threads && tasks() < 16 * threads && tasks() < strips * panels) {
            bool by_rows = wide == panels || (tall < strips && a.rows / tall > 2 * b.columns / wide);
            (by_rows ? tall : wide)++;
        }
    }
    i64 tasks() const { return tall * wide; }
    View<T> left(i64 task, i64 from_depth) const {
        i64 first = strips * (task / wide) / tall, last = strips * (task / wide + 1) / tall;
        return a.part(first * strip_rows, from_depth, (last - first) * strip_rows, depth);
    }
    View<T> right(i64 task, i64 from_depth) const {
        i64 first = panels * (task % wide) / wide, last = panels * (task % wide + 1) / wide;
        return b.part(from_depth, first * TILE_COLUMNS, depth, (last - first) * TILE_COLUMNS);
    }
    Result result(i64 task, Result whole, i64 from_depth) const {
        Result c = whole.from((left(task, 0).data - a.data) / a.down, (right(task, 0).data - b.data) / b.across);
        c.add_sums |= from_depth > 0;
        if (from_depth + depth < b.rows) c.rounded = nullptr;
        return c;
    }
};

// What the threads of one product share.
template <class T>
struct Job {
    Grid<T> grid;
    Result c;
    std::atomic<int> idle{0};

    // Whether a thread is waiting for work. It then counts as busy.
    bool hire() {
        int waiting = idle.load(std::memory_order_relaxed);
        return waiting && idle.compare_exchange_strong(waiting, waiting - 1);
    }
};

// Rows [first, last) of a task, from the inner position `at` on.
template <class T>
void run(Job<T>* job, i64 task, i64 first, i64 last, i64 at) {
    const Grid<T>& grid = job->grid;
    Workspace& space = workspace();
    for (i64 step = grid.strip_rows; at < grid.b.rows; at += grid.depth) {
        View<T> a = grid.left(task, at), b = grid.right(task, at);
        Result c = grid.result(task, job->c, at);
        i64 blocks = parts(grid.b.rows - at, grid.depth), panels = parts(b.columns, TILE_COLUMNS);
        i64 next_task = (task + (blocks == 1)) % grid.tasks(), next_at = blocks == 1 ? 0 : at + grid.depth;
        View<T> next_a = grid.left(next_task, next_at), next_b = grid.right(next_task, next_at);
        Ahead ahead;
        if (next_b.data != b.data) ahead.b = Fetch(next_b, panels * parts(last - first, TILE_ROWS));
        for (i64 row = first; row < last; row += step) {
            // Cores differ, and are shared with other programs. An idle one gets half of all that is left here.
            i64 middle = job->idle ? parts(first + last + (row - first) / blocks, 2 * step) * step : row;
            if (middle > row && last - middle >= FEWEST_ROWS && job->hire()) {
#pragma omp task firstprivate(job, task, middle, last, at)
                run(job, task, middle, last, at), job->idle++;
                last = middle;
            }
            if (std::exchange(space.held, b.data) != b.data) pack_block(b, space.block);
            View<T> rest = row + step < last ? a.part(row + step, 0, step, grid.depth)
                                             : next_a.part(blocks == 1 ? 0 : first, 0, step, grid.depth);
            ahead.a = Fetch(rest, panels * step / TILE_ROWS);
            strip_times_block(a.part(row, 0, step, a.columns), b.columns, c.from(row, 0), space, ahead);
        }
    }
}

}  // namespace

// c [rows, columns] = a [rows, inner] @ b [inner, columns], or += with `add`. No size is 0.
// c is either `sums` or, for factors in bf16, `rounded`. The other is null.
template <class T>
void product(i64 threads, i64 rows, i64 inner, i64 columns, const T* a, i64 a_transposed, const T* b, i64 b_transposed,
             f32* sums, bf16* rounded, i64 add) {
    Grid<T> grid(a_transposed ? View<T>{a, rows, inner, 1, rows} : View<T>{a, rows, inner, inner, 1},
                 b_transposed ? View<T>{b, inner, columns, 1, inner} : View<T>{b, inner, columns, columns, 1}, threads);
    std::unique_ptr<f32[]> unfinished(rounded && inner > grid.depth ? new f32[rows * columns] : nullptr);
    Job<T> job{grid, {rounded ? unfinished.get() : sums, rounded, columns, sums && add, rounded && add}};
    i64 tasks = grid.tasks();
    std::vector<std::atomic<bool>> taken(tasks);
#pragma omp parallel num_threads(threads)
    {
        workspace().held = nullptr;
        // A thread knows its next task, to fetch for it. Done with its own, it takes those of slower threads.
        i64 first = tasks * omp_get_thread_num() / threads, own = tasks * (omp_get_thread_num() + 1) / threads - first;
        for (i64 turn = 0; turn < tasks; turn++) {
            i64 task = turn < own ? first + turn : (first + tasks - 1 + own - turn) % tasks;
            if (!taken[task].exchange(true)) run(&job, task, 0, grid.left(task, 0).rows, 0);
        }
        job.idle++;
    }
}

EXPORT(product, f32)
#ifdef BF16_PRODUCTS
EXPORT(product, bf16)
#endif
#endif
