// Drawing a token from a row of logits, by inverting the cumulative distribution.
#include "vectors.hpp"

namespace {

// Weights add up in fp32 within a block. Across blocks that would stop noticing rare tokens.
constexpr i64 BLOCK = 256;

template <class T>
struct Distribution {
    const T* logits;
    i64 size;
    float temperature, top;
    std::vector<double> ends;  // the total weight up to each block's end

    Distribution(const T* logits, i64 size, float temperature) : logits(logits), size(size), temperature(temperature) {
        Vec tops = splat(-INFINITY);
        each_vector(size, VECTOR_BODY(at, n) { tops = larger(tops, padded(at, n)); });
        top = tops[0];
        for (int lane = 1; lane < W; lane++) top = std::max(top, tops[lane]);
        double sum = 0;
        for (i64 first = 0; first < size; first += BLOCK) {
            Vec sums{};
            each_vector(std::min(BLOCK, size - first), VECTOR_BODY(at, n) { sums += weights(first + at, n); });
            ends.push_back(sum += total(sums));
        }
    }

    __attribute__((always_inline)) Vec padded(i64 at, i64 n) const {
        Vec x = load(logits + at, n);
        for (i64 lane = n; lane < W; lane++) x[lane] = -INFINITY;
        return x;
    }
    __attribute__((always_inline)) Vec weights(i64 at, i64 n) const {
        return exp_negative((padded(at, n) - top) / temperature);
    }

    i64 token_at(double chance) const {
        double point = chance * ends.back();
        i64 block = std::upper_bound(ends.begin(), ends.end() - 1, point) - ends.begin(), token = 0;
        double sum = block ? ends[block - 1] : 0;
        // Rounding may leave the point just past the block's end, which then gives its last possible token.
        for (i64 at = block * BLOCK; at < std::min(size, (block + 1) * BLOCK) && sum <= point; at += W) {
            Vec some = weights(at, std::min<i64>(W, size - at));
            for (int lane = 0; lane < W && sum <= point; lane++)
                if (some[lane] > 0) token = at + lane, sum += some[lane];
        }
        return token;
    }
    float log_prob(i64 token) const { return (load(logits + token, 1)[0] - top) / temperature - std::log(ends.back()); }
};

}  // namespace

// The draws [first_draw[row], first_draw[row + 1]) come from one row. A row that is not finite gives NaN log-probs.
template <class T>
void draw(i64 threads, i64 rows, i64 size, const T* logits, float temperature, const i64* first_draw,
          const double* chances, i64* tokens, f32* log_probs) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (i64 row = 0; row < rows; row++) {
        Distribution<T> distribution(logits + row * size, size, temperature);
        for (i64 at = first_draw[row]; at < first_draw[row + 1]; at++) {
            tokens[at] = distribution.token_at(chances[at]);
            log_probs[at] = distribution.log_prob(tokens[at]);
        }
    }
}

EXPORT(draw, f32)
EXPORT(draw, bf16)
