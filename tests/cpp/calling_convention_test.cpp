// What core.h promises of every call. All operations enter through one path, so rms_norm stands for
// them.
#include <array>
#include <cstddef>
#include <limits>
#include <thread>

#include "ops/common/entry.h"
#include "support.h"

namespace onepass {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

constexpr Operation<onepass_rms_norm_args> kRmsNorm{onepass_rms_norm_query, onepass_rms_norm};

// A struct as a later release might declare it.
template <typename Struct>
struct Newer {
  explicit Newer(const Struct& fields) : known(fields) { known.struct_size = sizeof(Newer); }

  Struct known;
  std::array<uint8_t, 16> added{};
};

struct ValidCall : TensorTest {
  onepass_rms_norm_args args{.struct_size = sizeof(args),
                             .x = bf16({2, 8}, {2}),
                             .weight = bf16({8}, {3}),
                             .out = bf16({2, 8})};
  Values untouched = values_of(args.out);
  Values answer = Values(16, 3);

  [[nodiscard]] std::string query(onepass_needs* needs) const {
    return outcome_of(onepass_rms_norm_query(&args, needs));
  }
  [[nodiscard]] std::string run(const onepass_context* context) const {
    return outcome_of(onepass_rms_norm(&args, context));
  }
};

using Structs = ValidCall;

TEST_F(Structs, OnlyTheContextMayBeNull) {
  EXPECT_EQ(kRmsNorm(nullptr), "invalid: rms_norm: args: expected a struct, got null");
  EXPECT_EQ(query(nullptr), "invalid: rms_norm: needs: expected a struct, got null");
  EXPECT_EQ(run(nullptr), "ok");
}

TEST_F(Structs, ASizeThatWasNeverSetIsRefused) {
  for (const size_t size : {size_t{0}, sizeof(size_t) - 1, std::numeric_limits<size_t>::max()}) {
    SCOPED_TRACE(size);
    onepass_rms_norm_args unsized = args;
    unsized.struct_size = size;
    onepass_needs needs{.struct_size = size};
    const onepass_context context{.struct_size = size};
    EXPECT_THAT(kRmsNorm(&unsized), StartsWith("invalid: rms_norm: args->struct_size: "));
    EXPECT_THAT(query(&needs), StartsWith("invalid: rms_norm: needs->struct_size: "));
    EXPECT_THAT(run(&context), StartsWith("invalid: rms_norm: context->struct_size: "));
  }
  EXPECT_EQ(values_of(args.out), untouched);
}

TEST_F(Structs, ASizeThatCutsAFieldInTwoIsRefused) {
  args.struct_size = offsetof(onepass_rms_norm_args, eps) + 2;
  EXPECT_THAT(kRmsNorm(&args), StartsWith("invalid: rms_norm: args->struct_size: "));
}

TEST_F(Structs, FieldsBeyondAnOlderStructTakeTheirDefaults) {
  args.unit_offset = true;
  ASSERT_EQ(kRmsNorm(&args), "ok");
  ASSERT_NE(values_of(args.out), answer);

  args.struct_size = offsetof(onepass_rms_norm_args, unit_offset);
  ASSERT_EQ(kRmsNorm(&args), "ok");
  EXPECT_EQ(values_of(args.out), answer);

  args.struct_size = offsetof(onepass_rms_norm_args, out);
  EXPECT_EQ(kRmsNorm(&args), "invalid: rms_norm: out: expected a tensor, got none");
}

TEST_F(Structs, NewerArgumentsMustBeUnset) {
  Newer newer(args);
  ASSERT_EQ(kRmsNorm(&newer.known), "ok");
  EXPECT_EQ(values_of(args.out), answer);

  for (uint8_t& byte : newer.added) {
    byte = 1;
    EXPECT_THAT(kRmsNorm(&newer.known), StartsWith("unsupported: rms_norm: args: "));
    byte = 0;
  }
}

TEST_F(Structs, NewerContextFieldsMustBeUnset) {
  Newer context(onepass_context{});
  EXPECT_EQ(run(&context.known), "ok");
  context.added.back() = 1;
  EXPECT_THAT(run(&context.known), StartsWith("unsupported: rms_norm: context: "));
}

TEST_F(Structs, AQueryWritesOnlyTheNeedsThatItKnows) {
  Newer needs(onepass_needs{.workspace_bytes = 1});
  needs.added.fill(7);
  ASSERT_EQ(query(&needs.known), "ok");
  EXPECT_EQ(needs.known.struct_size, sizeof(needs));
  EXPECT_EQ(needs.known.workspace_bytes, 0);
  EXPECT_THAT(needs.added, testing::Each(7));
  EXPECT_EQ(values_of(args.out), untouched);

  needs.known.struct_size = offsetof(onepass_needs, counter_bytes);
  EXPECT_THAT(query(&needs.known), StartsWith("invalid: rms_norm: needs->struct_size: "));
}

struct Tensors : ValidCall {
  // Damages a copy of x, and expects a refusal that names x and writes nothing.
  void expect_refusal(const std::function<void(onepass_tensor&)>& damage,
                      const std::string& expected) const {
    onepass_rms_norm_args damaged = args;
    damage(damaged.x);
    EXPECT_THAT(kRmsNorm(&damaged), StartsWith("invalid: rms_norm: x: expected " + expected));
    EXPECT_EQ(values_of(args.out), untouched);
  }
};

TEST_F(Tensors, UnknownCodesAreRefused) {
  for (const int32_t code : {-1, ONEPASS_INT8 + 1, std::numeric_limits<int32_t>::max()}) {
    const std::string got = concat(", got ", code);
    expect_refusal([&](onepass_tensor& x) { x.dtype = code; }, "a onepass_dtype" + got);
    expect_refusal([&](onepass_tensor& x) { x.device.backend = code; }, "a onepass_backend" + got);
  }
}

TEST_F(Tensors, RanksOutOfRangeAreRefused) {
  expect_refusal([](onepass_tensor& x) { x.rank = -1; }, "at most 6 axes, got -1");
  expect_refusal([](onepass_tensor& x) { x.rank = 0; }, "at least 1 axis");
  expect_refusal([](onepass_tensor& x) { x.rank = 7; }, "at most 6 axes, got 7");
}

TEST_F(Tensors, NegativeSizesAndStridesAreRefused) {
  expect_refusal([](onepass_tensor& x) { x.shape[0] = -2; }, "sizes of at least 0, got -2");
  expect_refusal([](onepass_tensor& x) { x.strides[0] = -8; }, "strides of at least 0, got -8");
}

TEST_F(Tensors, NullAndMisalignedDataAreRefused) {
  expect_refusal([](onepass_tensor& x) { x.data = nullptr; }, "a pointer to its elements");
  expect_refusal([](onepass_tensor& x) { x.data = static_cast<char*>(x.data) + 1; },
                 "an address aligned for bfloat16");
}

TEST_F(Tensors, ExtentsThatOverflowAreRefused) {
  const auto expect_too_large = [&](const Sizes& shape, const Sizes& strides) {
    expect_refusal([&](onepass_tensor& x) { x = view(x.data, ONEPASS_BFLOAT16, shape, strides); },
                   "a tensor that fits in memory");
  };
  constexpr int64_t kRoot = int64_t{1} << 32;  // Its square wraps to zero.
  expect_too_large({kRoot, 8}, {kRoot, 1});
  expect_too_large({kRoot, kRoot, 8}, {0, 0, 1});
  expect_too_large({2, 8}, {int64_t{1} << 61, 1});  // Overflows only when counted in bytes.
}

TEST_F(Tensors, AnEmptyOneNeedsNoData) {
  args.x = args.out = view(nullptr, ONEPASS_BFLOAT16, {0, 8});
  EXPECT_EQ(kRmsNorm(&args), "ok");
}

TEST_F(Tensors, NoViewStepsAwayFromTheNullAddressOfAnEmptyOne) {
  const onepass_tensor raw = view(nullptr, ONEPASS_INT32, {3, 0}, {5, 1});
  const Tensor empty("x", raw);
  EXPECT_EQ(empty.strided().at<int32_t>(2, 0), nullptr);
  EXPECT_EQ(empty.rows().row<int32_t>(2), nullptr);
  EXPECT_EQ(empty.stride(0), 0);
}

TEST_F(Tensors, AnAbsentOneMayHoldAnything) {
  args.gate = {.data = &args, .dtype = ONEPASS_ABSENT, .rank = 99, .device = {.backend = 99}};
  ASSERT_EQ(kRmsNorm(&args), "ok");
  EXPECT_EQ(values_of(args.out), answer);
}

using Devices = ValidCall;

TEST_F(Devices, TheCpuIsAlwaysThere) {
  EXPECT_EQ(outcome_of(onepass_check_device({.backend = ONEPASS_CPU})), "ok");
}

TEST_F(Devices, OneCallCannotMixThem) {
  args.out.device = {.backend = ONEPASS_CUDA, .index = 1};
  EXPECT_EQ(kRmsNorm(&args), "invalid: rms_norm: out: expected device cpu like x, got cuda:1");
}

TEST_F(Devices, AMissingGpuIsReportedByEveryFunction) {
  constexpr onepass_device kGpu{.backend = ONEPASS_CUDA};
  const std::string outcome = outcome_of(onepass_check_device(kGpu));
  if (outcome == "ok") GTEST_SKIP() << "this machine has a GPU";
  ASSERT_THAT(outcome, testing::MatchesRegex("(unsupported|cuda): check_device: .+"));
  const std::string reason = outcome.substr(outcome.rfind(": "));

  args.x.device = args.weight.device = args.out.device = kGpu;
  EXPECT_THAT(kRmsNorm(&args), AllOf(HasSubstr("rms_norm"), EndsWith(reason)));
  EXPECT_EQ(values_of(args.out), untouched);

  void* counters = nullptr;
  EXPECT_THAT(outcome_of(onepass_stream_counters(kGpu, nullptr, &counters)),
              AllOf(HasSubstr("stream_counters"), EndsWith(reason)));
}

TEST(StreamCounters, AreNotLentOnTheCpu) {
  void* counters = nullptr;
  EXPECT_THAT(outcome_of(onepass_stream_counters({ONEPASS_CPU, 0}, nullptr, &counters)),
              HasSubstr("device: expected ONEPASS_CUDA"));
}

TEST(LastError, BelongsToItsThreadAndOutlastsSuccess) {
  onepass_check_device({.backend = 5});
  const char* message = onepass_last_error();
  std::thread([] {
    EXPECT_STREQ(onepass_last_error(), "");
    onepass_check_device({.backend = 6});
    EXPECT_THAT(onepass_last_error(), EndsWith("got 6"));
  }).join();
  ASSERT_EQ(onepass_check_device({.backend = ONEPASS_CPU}), ONEPASS_OK);
  EXPECT_STREQ(message, "check_device: device: expected a onepass_backend, got 5");
}

TEST(LastError, TakesThePlaceOfAnyException) {
  EXPECT_EQ(outcome_of(guarded("op", [] { throw std::length_error("too long"); })),
            "internal: op: too long");
}

TEST(Scratch, MustBeLongEnoughAndAlignedWhereItIsNeeded) {
  constexpr onepass_needs kNeeds{.workspace_bytes = 32, .counter_bytes = 8};
  alignas(16) std::array<char, 64> memory{};
  char* const start = memory.data();
  const auto check = [&](void* workspace, size_t workspace_bytes, size_t counter_bytes) {
    const onepass_context context{.workspace = workspace,
                                  .workspace_bytes = workspace_bytes,
                                  .counters = start + 48,
                                  .counter_bytes = counter_bytes};
    return outcome_of(guarded("op", [&] { check_scratch(kNeeds, context); }));
  };
  EXPECT_EQ(check(start, 32, 8), "ok");
  EXPECT_EQ(check(start, 31, 8),
            "invalid: op: workspace: expected the 32 bytes that the query asks for, got 31");
  EXPECT_EQ(check(nullptr, 32, 8),
            "invalid: op: workspace: expected the 32 bytes that the query asks for, got null");
  EXPECT_EQ(check(start, 32, 7),
            "invalid: op: counters: expected the 8 bytes that the query asks for, got 7");
  EXPECT_THAT(check(start + 8, 32, 8),
              StartsWith("invalid: op: workspace: expected 16-byte alignment, got 0x"));
  EXPECT_NO_THROW(check_scratch({}, {.workspace = start + 1}));
}

}  // namespace
}  // namespace onepass
