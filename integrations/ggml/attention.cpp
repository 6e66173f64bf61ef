#include "attention.h"

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>

namespace onepass_ggml {
namespace {

// Positions in a node's `src` and `op_params`. ggml has no names for them.
enum Source : uint8_t { kQ, kK, kV, kMask, kSinks, kSources };
enum Parameter : uint8_t { kScale, kMaxBias, kSoftcap, kPrecision, kVisibleKeys, kParameters };

// The axes of onepass's tensors. A mask has them too, until its head is chosen.
enum Axis : uint8_t { kSequence, kToken, kHead, kChannel };

// For each of those, the axis of a ggml tensor.
using Order = std::array<int, 4>;
constexpr Order kSourceOrder{3, 1, 2, 0};
constexpr Order kOutputOrder{3, 2, 1, 0};
constexpr Order kSinksOrder{3, 2, 0, 1};

onepass_dtype dtype_of(ggml_type type) {
  switch (type) {
    case GGML_TYPE_F32:
      return ONEPASS_FLOAT32;
    case GGML_TYPE_F16:
      return ONEPASS_FLOAT16;
    case GGML_TYPE_BF16:
      return ONEPASS_BFLOAT16;
    case GGML_TYPE_Q8_0:
      return ONEPASS_UINT8;
    default:
      return ONEPASS_ABSENT;
  }
}

// Quantised rows are passed as bytes.
int64_t element_bytes(ggml_type type) {
  return ggml_is_quantized(type) ? 1 : static_cast<int64_t>(ggml_type_size(type));
}

bool has_view(const ggml_tensor* tensor) {
  if (tensor == nullptr || dtype_of(tensor->type) == ONEPASS_ABSENT) return false;
  const auto is_whole = [&](size_t bytes) { return bytes % element_bytes(tensor->type) == 0; };
  return tensor->nb[0] == ggml_type_size(tensor->type) && std::ranges::all_of(tensor->nb, is_whole);
}

// Rules out ALiBi, and whatever a later ggml adds to the operation, such as a list of rows. Sums
// are float32, which is the most that kPrecision can ask for.
bool is_plain_attention(const ggml_tensor& node) {
  const auto is_set = [](auto value) { return value != decltype(value){}; };
  if (node.op != GGML_OP_FLASH_ATTN_EXT || is_set(node.op_params[kMaxBias]) ||
      std::any_of(node.op_params + kParameters, std::end(node.op_params), is_set) ||
      std::any_of(node.src + kSources, std::end(node.src), is_set)) {
    return false;
  }
  return has_view(&node) && std::all_of(node.src, node.src + kSinks, has_view) &&
         (node.src[kSinks] == nullptr || has_view(node.src[kSinks]));
}

// ggml asks about a node before it allocates it, and a query checks addresses without following
// them. So a tensor without memory gets a range of its own, with the alignment that it will have.
char* address_of(const ggml_tensor& tensor, int range) {
  if (tensor.data != nullptr) return static_cast<char*>(tensor.data);
  const uintptr_t unmapped = (uintptr_t{1} << 60) + (static_cast<uintptr_t>(range) << 48);
  return std::bit_cast<char*>(unmapped + tensor.view_offs);
}

class View {
 public:
  View(const ggml_tensor& source, const Order& order, int range, onepass_device device)
      : element_bytes_(element_bytes(source.type)),
        tensor_{address_of(source, range), dtype_of(source.type), 4, device} {
    for (int axis = 0; axis < 4; ++axis) {
      const int from = order.at(axis);
      const size_t row_bytes = ggml_row_size(source.type, source.ne[0]);
      tensor_.shape[axis] =
          from == 0 ? static_cast<int64_t>(row_bytes) / element_bytes_ : source.ne[from];
      tensor_.strides[axis] =
          from == 0 ? 1 : static_cast<int64_t>(source.nb[from]) / element_bytes_;
    }
  }

  int64_t size(Axis axis) const { return tensor_.shape[axis]; }

  // Indices first, first + step, and so on. The step divides the size.
  View every(Axis axis, int64_t first, int64_t step) const {
    View view = *this;
    view.tensor_.data =
        static_cast<char*>(tensor_.data) + first * tensor_.strides[axis] * element_bytes_;
    view.tensor_.shape[axis] /= step;
    view.tensor_.strides[axis] *= step;
    return view;
  }

  View at_most(Axis axis, int64_t count) const {
    View view = *this;
    view.tensor_.shape[axis] = std::min(size(axis), count);
    return view;
  }

  onepass_tensor tensor(std::initializer_list<Axis> axes = {kSequence, kToken, kHead,
                                                            kChannel}) const {
    onepass_tensor result{tensor_.data, tensor_.dtype, 0, tensor_.device};
    for (const Axis axis : axes) {
      result.shape[result.rank] = tensor_.shape[axis];
      result.strides[result.rank++] = tensor_.strides[axis];
    }
    return result;
  }

 private:
  int64_t element_bytes_;
  onepass_tensor tensor_;
};

}  // namespace

int32_t visible_keys_hint(const ggml_tensor& node) { return node.op_params[kVisibleKeys]; }

std::optional<Attention> Attention::translate(const ggml_tensor& node, onepass_device device,
                                              void* stream) {
  if (!is_plain_attention(node) || ggml_is_empty(&node)) return std::nullopt;
  const View q(*node.src[kQ], kSourceOrder, kQ, device);
  const View k(*node.src[kK], kSourceOrder, kK, device);
  const View v(*node.src[kV], kSourceOrder, kV, device);
  const View out(node, kOutputOrder, kSources, device);
  const View mask = View(*node.src[kMask], kSourceOrder, kMask, device)
                        .at_most(kToken, q.size(kToken))
                        .at_most(kChannel, k.size(kToken));

  // Masks repeat by modulo, so the heads and sequences that share one are a strided slice. Heads
  // have to keep their KV heads: a slice takes evenly from every group, or one from some groups.
  const int64_t head_step = mask.size(kHead);
  const int64_t sequence_step = mask.size(kSequence) < q.size(kSequence) ? mask.size(kSequence) : 1;
  const int64_t group = q.size(kHead) / k.size(kHead);
  if (group % head_step != 0 && head_step % group != 0) return std::nullopt;
  if (v.size(kHead) != k.size(kHead)) return std::nullopt;  // Slices could hide the difference.
  const int64_t kv_head_step = std::max<int64_t>(head_step / group, 1);

  Attention attention(stream);
  for (int64_t sequence = 0; sequence < sequence_step; ++sequence) {
    for (int64_t head = 0; head < head_step; ++head) {
      const auto slice = [&](const View& view, int64_t first, int64_t step) {
        return view.every(kSequence, sequence, sequence_step).every(kHead, first, step);
      };
      onepass_masked_attention_args call{
          .struct_size = sizeof(call),
          .q = slice(q, head, head_step).tensor(),
          .k = slice(k, head / group, kv_head_step).tensor(),
          .v = slice(v, head / group, kv_head_step).tensor(),
          .mask = slice(mask, head, head_step).tensor({kSequence, kToken, kChannel}),
          .out = slice(out, head, head_step).tensor(),
          .scale = std::bit_cast<float>(node.op_params[kScale]),
          .softcap = std::bit_cast<float>(node.op_params[kSoftcap]),
          .row_format =
              node.src[kK]->type == GGML_TYPE_Q8_0 ? ONEPASS_ROWS_Q8_0 : ONEPASS_ROWS_PLAIN};
      if (node.src[kSinks] != nullptr) {
        const View sinks(*node.src[kSinks], kSinksOrder, kSinks, device);
        call.sinks = sinks.every(kHead, head, head_step).tensor({kHead});
      }
      if (!attention.add(call)) return std::nullopt;
    }
  }
  return attention;
}

// The library is the judge of types, head sizes and alignment.
bool Attention::add(const onepass_masked_attention_args& call) {
  onepass_needs needs{.struct_size = sizeof(needs), .stream = stream_};
  if (onepass_masked_attention_query(&call, &needs) != ONEPASS_OK) return false;
  calls_.push_back(call);
  workspace_bytes_ = std::max(workspace_bytes_, needs.workspace_bytes);
  needs_counters_ = needs_counters_ || needs.counter_bytes > 0;
  return true;
}

onepass_status Attention::run(void* workspace) const {
  onepass_context context{.struct_size = sizeof(context),
                          .stream = stream_,
                          .workspace = workspace,
                          .workspace_bytes = workspace_bytes_};
  if (needs_counters_) {
    const onepass_device device = calls_.front().q.device;
    const onepass_status status = onepass_stream_counters(device, stream_, &context.counters);
    if (status != ONEPASS_OK) return status;
    context.counter_bytes = ONEPASS_COUNTER_BYTES;
  }
  for (const onepass_masked_attention_args& call : calls_) {
    const onepass_status status = onepass_masked_attention(&call, &context);
    if (status != ONEPASS_OK) return status;
  }
  return ONEPASS_OK;
}

}  // namespace onepass_ggml
