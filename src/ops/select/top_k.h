// What every selection shares, and the checked form of top_k.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/views.h"
#include "math/elementary.h"
#include "math/rounding.h"
#include "ops/common/bad_index.h"
#include "runtime/bad_value_log.h"
#include "runtime/runtime.h"

namespace onepass {

inline constexpr uint32_t kZeroGrade = 0x80000000;

// A score as an integer of the same order, in which -0 equals 0. On the GPU the maximum turns every
// NaN into the one whose grade is the highest of all. The CPU grades none.
ONEPASS_INLINE uint32_t grade_of(float score) {
  const uint32_t bits = bits_of(max_or_nan(score, -kInfinity));
  return bits >= kZeroGrade ? -bits : bits + kZeroGrade;
}

// NaN for a grade beyond an infinity's.
ONEPASS_INLINE float score_of(uint32_t grade) {
  return float_of(grade >= kZeroGrade ? grade - kZeroGrade : -grade);
}

// The definition of a selection: the places of the best k scores, ascending. There is none if it
// has to choose and a score is NaN.
std::optional<std::vector<int>> best_places(std::span<const float> scores, int k);

// A cluster takes a row, and each of its blocks a run of *words*, which are 32 scores each.
struct TopKPlan {
  static constexpr int kFewestThreads = 256;
  static constexpr int kMostThreads = 1024;

  // A row that turns out to be short leaves blocks idle, rather than give them fewer than this.
  static constexpr int kFewestWords = 256;

  int cluster_size;
  int threads;
  int most_words;  // Of a block.
};

TopKPlan plan_top_k(int rows, int columns, const Gpu& gpu);

enum class TopKRule : uint8_t { kStart, kEnd };

struct TopKParams {
  Rows scores;
  Rows indices;
  Integers starts;
  Integers ends;
  int rows;
  int columns;
  int k;
  onepass_dtype dtype;
  BadValueLog log;

  [[nodiscard]] ONEPASS_INLINE int64_t start(int row) const { return starts ? starts.at(row) : 0; }
  [[nodiscard]] ONEPASS_INLINE int64_t end(int row) const { return ends ? ends.at(row) : columns; }
};

void top_k_cpu(const TopKParams& params);
void top_k_cuda(const TopKParams& params, const TopKPlan& plan, void* stream);

}  // namespace onepass
