// Matrix products in fp32, for the shapes of a transformer's layers.
//
// Their operands come from main memory and are used only a few hundred times, so a product easily spends
// a sixth of its time waiting for them. Here the innermost loop asks, a cache line at a time, for all that will be
// needed next.
// The order of each sum depends on the inner size and the operands' layout alone, not on rows or threads.
#include <atomic>

#include "vectors.hpp"

#if defined(__x86_64__) && defined(__FMA__)  // elsewhere torch's library may have matrix units, as on Apple's chips
namespace {

// A tile of c fills the registers. A block of b is packed once, into panels as wide as a tile, and with the next
// block it fills the second-level cache. Strips of a then go past it.
constexpr int TILE_ROWS = W == 16 ? 8 : 6, TILE_VECTORS = W == 16 ? 3 : 2, TILE_COLUMNS = TILE_VECTORS * W;
constexpr i64 BLOCK_DEPTH = 576, BLOCK_SIZE = BLOCK_DEPTH * 12 * W, TASK_ROWS = 4096, OWN_ROWS = 256;
// A transposed a is packed too. Its lines lie far apart and evict each other, so fewer are fetched at once.
constexpr i64 PACKED_ROWS = 48, PACKED_DEPTH = 192;
constexpr int STEPS_PER_FETCH = 4;
constexpr i64 FEWEST_ROWS = 48;  // that repay another thread for packing the block again

// One of its two steps is 1.
struct View {
    const f32* data;
    i64 rows, columns, down, across;

    View part(i64 row, i64 column, i64 most_rows, i64 most_columns) const {
        return {data + row * down + column * across, std::min(most_rows, rows - row),
                std::min(most_columns, columns - column), down, across};
    }
};

// The cache lines of a view, to be fetched in equal shares during so many tiles.
struct Fetch {
    const f32* run = nullptr;
    i64 at = 0, length = 0, step = 0, left = 0, share = 0;

    Fetch() {}
    Fetch(View v, i64 tiles) : run(v.data) {
        bool by_rows = v.across == 1;
        length = by_rows ? v.columns : v.rows, step = by_rows ? v.down : v.across;
        left = (by_rows ? v.rows : v.columns) * parts(length, LINE), share = parts(left, tiles);
    }
};
struct Ahead {
    Fetch c, a, b;
};

template <bool Packed>
__attribute__((noinline)) void tile(const f32* a, i64 a_down, const f32* panel, i64 depth, f32* c, i64 c_down, bool add,
                                    Ahead& ahead) {
    Vec sums[TILE_ROWS][TILE_VECTORS];
#define EACH_SUM UNROLLED for (int i = 0; i < TILE_ROWS; i++) UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
    EACH_SUM sums[i][j] = Vec{};
    auto step = [&]() __attribute__((always_inline)) {
        add_outer_product(sums, [&](int i) { return a[Packed ? i : i * a_down]; }, panel);
        a += Packed ? TILE_ROWS : 1, panel += TILE_COLUMNS;
    };
    for (Fetch* fetch : {&ahead.c, &ahead.a, &ahead.b}) {
        i64 lines = std::min({fetch->share, fetch->left, depth / STEPS_PER_FETCH});
        fetch->left -= lines, depth -= lines * STEPS_PER_FETCH;
        for (; lines; lines--) {
            fetch_line(fetch->run + fetch->at);
            if ((fetch->at += LINE) >= fetch->length) fetch->at = 0, fetch->run += fetch->step;
            UNROLLED for (int i = 0; i < STEPS_PER_FETCH; i++) step();
        }
    }
#pragma GCC unroll 2
    for (; depth; depth--) step();
    EACH_SUM store(c + i * c_down + j * W, add ? sums[i][j] + load(c + i * c_down + j * W, W) : sums[i][j], W);
}

// Copies a view into panels [columns / WIDTH, rows, WIDTH]. Past the view's edge they hold zeros.
void pack_block(View from, f32* panels) {
    constexpr int WIDTH = TILE_COLUMNS;
    auto place = [&](i64 i, i64 j) { return panels + (j / WIDTH * from.rows + i) * WIDTH + j % WIDTH; };
    i64 whole_columns = from.columns / W * W, whole_rows = from.across == 1 ? from.rows : from.rows / W * W;
    if (from.across == 1) {
        for (i64 row = 0; row < from.rows; row++)
            for (i64 first = 0; first < whole_columns; first += WIDTH) {
                const f32* source = from.data + row * from.down + first;
                UNROLLED for (int j = 0; j < WIDTH; j += W)
                    if (first + j < whole_columns) store(place(row, first) + j, load(source + j, W), W);
            }
    } else {
        for (i64 column = 0; column < whole_columns; column += W)
            for (i64 row = 0; row < whole_rows; row += W) {
                Vec square[W];
                UNROLLED for (int i = 0; i < W; i++) square[i] = load(from.data + (column + i) * from.across + row, W);
                transpose(square);
                UNROLLED for (int i = 0; i < W; i++) store(place(row, column) + i * WIDTH, square[i], W);
            }
    }
    for (i64 column = whole_rows < from.rows ? 0 : whole_columns; column < parts(from.columns, WIDTH) * WIDTH; column++)
        for (i64 row = column < whole_columns ? whole_rows : 0; row < from.rows; row++)
            *place(row, column) = column < from.columns ? from.data[row * from.down + column * from.across] : 0;
}

// Copies a transposed view into strips [rows / TILE_ROWS, columns, TILE_ROWS]. The last row fills up the last strip.
void pack_strips(View from, f32* strips) {
    i64 depth = from.columns;
    for (i64 k = 0; k < depth; k++, strips += TILE_ROWS) {
        const f32* source = from.data + k * from.across;
        if (from.rows == PACKED_ROWS)
            UNROLLED for (int i = 0; i < PACKED_ROWS; i += TILE_ROWS)
                memcpy(strips + i * depth, source + i, 4 * TILE_ROWS);
        else
            for (i64 i = 0; i < from.rows; i += TILE_ROWS)
                for (int j = 0; j < TILE_ROWS; j++) strips[i * depth + j] = source[std::min(i + j, from.rows - 1)];
    }
}

// Kept from call to call, as fresh pages are dear.
struct alignas(64) Workspace {
    f32 block[BLOCK_SIZE], strip[PACKED_DEPTH * PACKED_ROWS], rows[TILE_ROWS * BLOCK_DEPTH];
    const f32* held;  // where the block came from
};
Workspace& workspace() {
    static thread_local std::vector<Workspace> one(1);
    return one[0];
}

// c (+)= strip @ the packed block, which has so many columns.
void strip_times_block(View strip, i64 columns, f32* c, i64 c_down, bool add, Workspace& space, Ahead& ahead) {
    bool packed = strip.across != 1;
    const f32* a = strip.data;
    i64 depth = strip.columns, a_down = strip.down;
    if (packed) {
        pack_strips(strip, space.strip);
        a = space.strip;
    } else if (strip.rows < TILE_ROWS || strip.down % 1024 == 0) {
        // A short strip is filled up. Rows that lie whole pages apart would share one set of the first-level cache.
        for (i64 i = 0; i < TILE_ROWS; i++)
            std::copy_n(strip.data + std::min(i, strip.rows - 1) * strip.down, depth, space.rows + i * depth);
        a = space.rows, a_down = depth;
    }
    auto multiply = packed ? tile<true> : tile<false>;
    for (i64 row = 0; row < strip.rows; row += TILE_ROWS)
        for (i64 column = 0; column < columns; column += TILE_COLUMNS) {
            f32* to = c + row * c_down + column;
            const f32* panel = space.block + column * depth;
            View part = View{c, strip.rows, columns, c_down, 1}.part(row, column, TILE_ROWS, TILE_COLUMNS);
            ahead.c = Fetch(part, 1);
            if (part.rows == TILE_ROWS && part.columns == TILE_COLUMNS) {
                multiply(a + row * depth, a_down, panel, depth, to, c_down, add, ahead);
                continue;
            }
            f32 whole[TILE_ROWS][TILE_COLUMNS];
            multiply(a + row * depth, a_down, panel, depth, whole[0], TILE_COLUMNS, false, ahead);
            for (i64 i = 0; i < part.rows; i++, to += c_down)
                for (i64 j = 0; j < part.columns; j++) to[j] = add ? to[j] + whole[i][j] : whole[i][j];
        }
}

// c in a grid of tasks, each of which goes through the whole inner size.
struct Grid {
    View a, b;
    i64 strip_rows, depth, strips, panels, tall, wide;

    Grid(View a, View b, i64 threads) : a(a), b(b), strip_rows(a.across == 1 ? TILE_ROWS : PACKED_ROWS) {
        depth = parts(parts(b.rows, parts(b.rows, a.across == 1 ? BLOCK_DEPTH : PACKED_DEPTH)), W) * W;
        strips = parts(a.rows, strip_rows), panels = parts(b.columns, TILE_COLUMNS);
        tall = parts(a.rows, TASK_ROWS), wide = parts(panels, BLOCK_SIZE / depth / TILE_COLUMNS);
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
    View left(i64 task, i64 from_depth) const {
        i64 first = strips * (task / wide) / tall, last = strips * (task / wide + 1) / tall;
        return a.part(first * strip_rows, from_depth, (last - first) * strip_rows, depth);
    }
    View right(i64 task, i64 from_depth) const {
        i64 first = panels * (task % wide) / wide, last = panels * (task % wide + 1) / wide;
        return b.part(from_depth, first * TILE_COLUMNS, depth, (last - first) * TILE_COLUMNS);
    }
    i64 corner(i64 task) const {
        return (left(task, 0).data - a.data) / a.down * b.columns + (right(task, 0).data - b.data) / b.across;
    }
};

// What the threads of one product share.
struct Job {
    Grid grid;
    f32* c;
    bool add;
    std::atomic<int> idle{0};

    // Whether a thread is waiting for work. It then counts as busy.
    bool hire() {
        int waiting = idle.load(std::memory_order_relaxed);
        return waiting && idle.compare_exchange_strong(waiting, waiting - 1);
    }
};

// Rows [first, last) of a task, from the inner position `at` on.
void run(Job* job, i64 task, i64 first, i64 last, i64 at) {
    const Grid& grid = job->grid;
    Workspace& space = workspace();
    f32* c = job->c + grid.corner(task);
    for (i64 step = grid.strip_rows; at < grid.b.rows; at += grid.depth) {
        View a = grid.left(task, at), b = grid.right(task, at);
        i64 blocks = parts(grid.b.rows - at, grid.depth), panels = parts(b.columns, TILE_COLUMNS);
        i64 next_task = (task + (blocks == 1)) % grid.tasks(), next_at = blocks == 1 ? 0 : at + grid.depth;
        View next_a = grid.left(next_task, next_at), next_b = grid.right(next_task, next_at);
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
            View rest = row + step < last ? a.part(row + step, 0, step, grid.depth)
                                          : next_a.part(blocks == 1 ? 0 : first, 0, step, grid.depth);
            ahead.a = Fetch(rest, panels * step / TILE_ROWS);
            strip_times_block(a.part(row, 0, step, a.columns), b.columns, c + row * grid.b.columns, grid.b.columns,
                              job->add || at, space, ahead);
        }
    }
}

}  // namespace

// c [rows, columns] = a [rows, inner] @ b [inner, columns], or += with `add`. No size is 0.
template <class T>
void product(i64 threads, i64 rows, i64 inner, i64 columns, const T* a, i64 a_transposed, const T* b, i64 b_transposed,
             T* c, i64 add) {
    Grid grid(a_transposed ? View{a, rows, inner, 1, rows} : View{a, rows, inner, inner, 1},
              b_transposed ? View{b, inner, columns, 1, inner} : View{b, inner, columns, columns, 1}, threads);
    Job job{grid, c, add != 0};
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
#endif
