#include "core/overlap.h"

#include <array>
#include <bitset>
#include <random>
#include <utility>

#include "core/error.h"
#include "core/formats.h"
#include "support.h"

namespace onepass {
namespace {

// Views of one buffer, whose contents are never touched.
class Overlap : public testing::Test {
 protected:
  static constexpr int kTrials = 200'000;
  static constexpr size_t kRandomBytes = 1024;  // Random views stay within this many.

  struct Footprint {
    std::bitset<kRandomBytes> bytes;
    bool repeats = false;
  };

  onepass_tensor slice(int64_t first, const Sizes& shape, const Sizes& strides,
                       onepass_dtype dtype = ONEPASS_BFLOAT16) {
    return view(&memory_.at(first * element_bytes(dtype)), dtype, shape, strides);
  }

  onepass_tensor random_view() {
    constexpr std::array kTypes{ONEPASS_BOOL, ONEPASS_BFLOAT16, ONEPASS_FLOAT32};
    const auto up_to = [&](int most) { return std::uniform_int_distribution(0, most)(random_); };
    Sizes shape(up_to(3));
    Sizes strides(shape.size());
    for (int64_t& size : shape) size = up_to(4);
    for (int64_t& stride : strides) stride = up_to(16);
    const onepass_dtype dtype = kTypes.at(up_to(2));
    return slice(up_to(16), shape, strides, dtype);
  }

  // Visits every element.
  [[nodiscard]] Footprint footprint_of(const Tensor& tensor) const {
    const int width = element_bytes(tensor.dtype());
    Sizes starts{static_cast<const char*>(tensor.data()) - memory_.data()};
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      for (const int64_t start : std::exchange(starts, {})) {
        for (int64_t i = 0; i < tensor.size(axis); ++i) {
          starts.push_back(start + i * tensor.stride(axis) * width);
        }
      }
    }
    Footprint footprint;
    for (const int64_t start : starts) {
      footprint.repeats |= footprint.bytes.test(start);
      for (int byte = 0; byte < width; ++byte) footprint.bytes.set(start + byte);
    }
    return footprint;
  }

  [[nodiscard]] std::string describe(const Tensor& tensor) const {
    return concat(dtype_name(tensor.dtype()), list_text(tensor.shape()), " with strides ",
                  list_text(tensor.strides()), " at byte ",
                  static_cast<const char*>(tensor.data()) - memory_.data());
  }

  void expect_separate(std::initializer_list<onepass_tensor> views) const {
    for (const onepass_tensor& first : views) {
      const Tensor a("a", first);
      EXPECT_FALSE(may_overlap_itself(a)) << describe(a);
      for (const onepass_tensor& second : views) {
        const Tensor b("b", second);
        EXPECT_EQ(may_overlap(a, b), &first == &second) << describe(a) << " and " << describe(b);
      }
    }
  }

 private:
  alignas(16) std::array<char, 1 << 16> memory_{};
  std::mt19937 random_{1};
};

TEST_F(Overlap, BetweenTwoTensorsIsNeverMissed) {
  int overlaps = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::array views{random_view(), random_view()};
    const Tensor a("a", views[0]);
    const Tensor b("b", views[1]);
    if ((footprint_of(a).bytes & footprint_of(b).bytes).none()) continue;
    ++overlaps;
    ASSERT_TRUE(may_overlap(a, b)) << describe(a) << " and " << describe(b);
  }
  EXPECT_GT(overlaps, kTrials / 20);
}

TEST_F(Overlap, WithinATensorIsNeverMissed) {
  int overlaps = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const onepass_tensor raw = random_view();
    const Tensor tensor("tensor", raw);
    if (!footprint_of(tensor).repeats) continue;
    ++overlaps;
    ASSERT_TRUE(may_overlap_itself(tensor)) << describe(tensor);
  }
  EXPECT_GT(overlaps, kTrials / 20);
}

TEST_F(Overlap, SparesNeighbours) {
  expect_separate({slice(0, {4, 8}, {8, 1}), slice(32, {4, 8}, {8, 1})});
}

TEST_F(Overlap, SparesTheHeadsOfAPackedProjection) {
  const Sizes strides{1536, 512, 64, 1};  // [batch, 3 tokens, 4 + 2 + 2 heads, 64]
  expect_separate({slice(0, {2, 3, 4, 64}, strides), slice(256, {2, 3, 2, 64}, strides),
                   slice(384, {2, 3, 2, 64}, strides)});
}

TEST_F(Overlap, SparesTheKeyAndValueHalvesOfEachPage) {
  const Sizes shape{3, 2, 16, 64};  // [page, head, slot, channel]
  const Sizes heads_first{4096, 1024, 64, 1};
  const Sizes slots_first{4096, 64, 128, 1};
  expect_separate({slice(0, shape, heads_first), slice(2048, shape, heads_first)});
  expect_separate({slice(0, shape, slots_first), slice(2048, shape, slots_first)});
}

TEST_F(Overlap, SparesKeysAndValuesThatAlternateInPaddedPages) {
  const Sizes shape{3, 2, 4, 64};
  const Sizes strides{1024 + 8, 64, 256, 1};
  expect_separate({slice(0, shape, strides), slice(128, shape, strides)});
}

TEST_F(Overlap, SparesStatesOfDifferentTypesInOnePool) {
  // Each slot's 4096 bytes hold a transposed convolution history, then a recurrent state.
  expect_separate({slice(0, {5, 128, 3}, {2048, 1, 128}),
                   slice(192, {5, 16, 16}, {1024, 16, 1}, ONEPASS_FLOAT32)});
}

TEST_F(Overlap, IgnoresTheStrideOfAnAxisOfOne) {
  expect_separate({slice(0, {1, 4, 8}, {0, 16, 1}), slice(8, {1, 4, 8}, {3, 16, 1})});
}

}  // namespace
}  // namespace onepass
