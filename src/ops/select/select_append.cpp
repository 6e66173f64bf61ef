#include "ops/select/select_append.h"

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "onepass/select.h"
#include "ops/common/entry.h"
#include "ops/common/row_output.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;
constexpr auto kRules = select_rules("select_append");

class SelectAppend {
 public:
  SelectAppend(const onepass_select_append_args& args, Call& call)
      : keys_(call.required("keys", args.keys)),
        rows_(call.optional("rows", args.rows)),
        batch_(args, call, keys_, 1, Access::kWrite, static_cast<bool>(rows_)) {
    params_.requests = batch_.requests();
    params_.cache = batch_.cache();
    keys_.expect_activation_dtype();
    if (!params_.cache.is_fp8()) keys_.expect_dtype({params_.cache.dtype});
    params_.keys = batch_.by_token(keys_);
    params_.dtype = keys_.dtype();
    params_.fp8 = check_fp8_options(args.fp8);
    params_.hadamard = args.hadamard;
    if (args.hadamard && !params_.cache.is_fp8())
      reject("hadamard", "false for a 16-bit cache", "true");
    params_.token_rows = rows_.expect_index_dtype().expect_shape(batch_.shape_with({})).integers();
    params_.cache_rows = rows_ ? static_cast<int>(args.cache.shape[0] * args.cache.shape[1]) : 0;
    check_formula(args, call);
    check_recent(args, call);
  }

  void check_values(const ValueChecker& checker) const {
    const std::vector<int64_t> slots = params_.slots.padding.read(checker, slots_);
    const std::vector<Request> requests = batch_.read_requests(checker, slots);
    if (slots_) check_slots(requests, slots);
    if (rows_) check_rows(requests, checker.read(rows_));
    batch_.check_pages(checker, requests, [&](const Request& request) {
      return params_.requests.pools_at(request.first_new_position() - 1);
    });
  }

  [[nodiscard]] bool empty() const { return params_.requests.tokens() == 0; }
  void run_cpu() const { select_append_cpu(params_); }

  [[nodiscard]] SelectAppendPlan plan(const Gpu& gpu) const {
    using Plan = SelectAppendPlan;
    const Requests& requests = params_.requests;
    const bool may_share_slots = slots_ && params_.places > 0 && requests.count() > 1;
    const int checking_blocks =
        may_share_slots ? ceil_div(params_.slot_count, Plan::kSlotsPerBlock) : 0;
    const int64_t warps = int64_t{requests.count()} + requests.tokens();
    const LaunchShape shape{.blocks = checking_blocks + ceil_div<int64_t>(warps, Plan::kWarps),
                            .threads = Plan::kThreads};
    return {.checking_blocks = checking_blocks, .launch = gpu.accept(shape)};
  }

  void run_cuda(const SelectAppendPlan& plan, const onepass_context& context) const {
    SelectAppendParams params = params_;
    params.log = BadValueLog(kRules);
    select_append_cuda(params, plan, context.stream);
  }

 private:
  void check_formula(const onepass_select_append_args& args, Call& call) {
    const Tensor gates = call.optional("gates", args.gates);
    gates.expect_dtype({keys_.dtype()}).expect_shape(keys_.shape()).expect_rows_aligned_to(16);
    params_.gates = batch_.by_token(gates);

    const auto parameter = [&](std::string_view name, const onepass_tensor& raw,
                               std::initializer_list<int64_t> shape) {
      const Tensor tensor = call.optional(name, raw);
      return tensor.expect_dtype({keys_.dtype(), ONEPASS_FLOAT32})
          .expect_shape(shape)
          .expect_contiguous()
          .float_array();
    };
    params_.position_bias =
        parameter("position_bias", args.position_bias, {pool_size(), kIndexChannels});
    params_.norm_weight = parameter("norm_weight", args.norm_weight, {kIndexChannels});
    params_.norm_bias = parameter("norm_bias", args.norm_bias, {kIndexChannels});
    if (params_.norm_bias && !params_.norm_weight)
      reject("norm_bias", "none without norm_weight", "a tensor");
    require_not_negative("norm_eps", args.norm_eps);
    params_.eps = args.norm_eps;
  }

  void check_recent(const onepass_select_append_args& args, Call& call) {
    const Tensor recent = call.optional("recent", args.recent, Access::kWrite);
    slots_ = call.optional("slots", args.slots);
    const int requests = params_.requests.count();
    if (!recent && (pool_size() > 1 || slots_))
      reject("recent",
             slots_ ? "a tensor, since slots is given" : "a tensor, since pool_size is above 1",
             "none");
    const int64_t slots = slots_ ? kAny : requests;
    const Tensor gates = call.optional("recent_gates", args.recent_gates, Access::kWrite);
    if (gates && !recent) reject("recent", "a tensor, since recent_gates is given", "none");
    if (gates) {
      recent.expect_shape({slots, kAny, kIndexChannels});
      gates.expect_shape(recent.shape());
    } else {
      recent.expect_shape({slots, kAny, 2, kIndexChannels});
    }
    for (const Tensor& tensor : {recent, gates})
      tensor.expect_dtype({keys_.dtype()}).expect_rows_aligned_to(16);
    if (recent && recent.size(1) < pool_size() - 1)
      reject("recent", concat("at least ", pool_size() - 1, " places a slot"), recent.size(1));

    params_.recent_keys = recent.strided();
    params_.recent_gates = gates.strided();
    if (recent && !gates) {
      params_.recent_gates = {params_.recent_keys.at<uint16_t>(0, 0, 1),
                              params_.recent_keys.strides};
    }
    params_.slot_count = recent ? recent.count(0) : requests;
    params_.places = recent ? recent.count(1) : 0;
    if (args.padding_slot.is_set && !slots_)
      reject("slots", "a tensor, since padding_slot is given", "none");
    params_.slots = {slots_.expect_index_dtype().expect_shape({requests}).integers(),
                     PaddingSlot(args.padding_slot, params_.slot_count)};
  }

  void check_slots(std::span<const Request> requests, std::span<const int64_t> slots) const {
    std::unordered_map<int64_t, int> owners;
    for (const Request& request : requests) {
      const int64_t slot = slots[request.index];
      const std::string name = concat("slots[", request.index, "]");
      if (slot < 0 || slot >= params_.slot_count)
        reject(name, concat("-1 to ", params_.slot_count - 1), slot);
      const auto [owner, is_first] = owners.emplace(slot, request.index);
      if (!is_first && params_.places > 0)
        reject(name, concat("a slot that request ", owner->second, " does not have"), slot);
    }
  }

  void check_rows(std::span<const Request> requests, std::span<const int64_t> rows) const {
    for (const Request& request : requests) {
      const int first = params_.requests.pools_at(request.first_new_position() - 1);
      for (int pool = first; pool < params_.requests.pools_at(request.length - 1); ++pool) {
        const int token = params_.last_token(request, pool);
        if (rows[token] == -1 || params_.key_ending_at(rows[token]) >= 0) continue;
        const std::string subscript =
            rows_.rank() == 1 ? concat(token) : concat(request.index, ", ", token - request.start);
        reject(concat("rows[", subscript, "]"),
               kRules.at(static_cast<size_t>(SelectRule::kRow)).expected, rows[token]);
      }
    }
  }

  [[nodiscard]] int pool_size() const { return params_.requests.pool_size.value(); }

  Tensor keys_;
  Tensor rows_;
  Tensor slots_;
  IndexedBatch batch_;
  SelectAppendParams params_{};
};

}  // namespace
}  // namespace onepass

onepass_status onepass_select_append_query(const onepass_select_append_args* args,
                                           onepass_needs* needs) {
  return onepass::query_op<onepass::SelectAppend>("select_append", args, needs);
}

onepass_status onepass_select_append(const onepass_select_append_args* args,
                                     const onepass_context* context) {
  return onepass::run_op<onepass::SelectAppend>("select_append", args, context);
}
