#include "ops/select/radix_select.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "runtime/packing.h"

namespace onepass {

std::optional<std::vector<int>> top_k_indices(std::span<const float> scores, int k) {
  std::vector<int> indices(scores.size());
  std::iota(indices.begin(), indices.end(), 0);
  if (k >= std::ssize(indices)) return indices;
  if (std::ranges::any_of(scores, [](float score) { return std::isnan(score); })) return {};
  const auto rank = [&](int index) { return std::pair(~radix_key(scores[index]), index); };
  std::ranges::nth_element(indices, indices.begin() + k, {}, rank);
  indices.resize(k);
  std::ranges::sort(indices);
  return indices;
}

RadixSelectPlan plan_radix_select(int rows, int columns, const Gpu& gpu) {
  constexpr unsigned kLongRun = 4096;  // In words. More take shared memory from other blocks.
  constexpr unsigned kMinWords = RadixSelectPlan::kMinWords;

  const unsigned longest_run = RadixSelectPlan::longest_run(gpu);
  const unsigned words = ceil_div(columns, 32);
  unsigned to_fill_gpu =
      std::bit_floor(std::min<unsigned>(gpu.multiprocessors / rows, words / kMinWords));
  if (const auto size = static_cast<int>(to_fill_gpu);
      rows * size > usable_multiprocessors(gpu, size))
    to_fill_gpu /= 2;
  const unsigned to_fit = std::bit_ceil(ceil_div(words, kLongRun));
  const int min_blocks =
      gpu.require_cluster(static_cast<int>(std::bit_ceil(ceil_div(words, longest_run))));
  const unsigned blocks =
      std::min<unsigned>(std::max(to_fill_gpu, to_fit), std::max(gpu.largest_cluster, min_blocks));
  const unsigned max_words = RadixSelectPlan::block_words(columns, static_cast<int>(blocks));

  // With few blocks, only more threads can hide the latency of memory.
  const bool has_many_blocks = int64_t{rows} * blocks > int64_t{2} * gpu.multiprocessors;
  const unsigned threads = std::bit_ceil(has_many_blocks ? max_words / 2 : words / blocks * 4);
  return {.cluster_size = static_cast<int>(blocks),
          .threads = std::clamp<int>(static_cast<int>(threads), RadixSelectPlan::kMinThreads,
                                     RadixSelectPlan::kMaxThreads),
          .max_words = static_cast<int>(max_words)};
}

}  // namespace onepass
