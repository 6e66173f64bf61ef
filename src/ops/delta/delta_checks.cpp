#include "ops/delta/delta_checks.h"

#include <algorithm>

#include "core/error.h"
#include "core/formats.h"
#include "ops/common/entry.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;
constexpr int kMaxHeads = 1 << 16;

FloatTensor by_token_and_head(const Tensor& tensor) {
  return {.first = tensor.float_array(),
          .token_stride = tensor.stride(0),
          .head_stride = tensor.stride(1)};
}

StatePool check_states(const Tensor& states, int heads) {
  states.expect_dtype({ONEPASS_FLOAT32, ONEPASS_BFLOAT16, ONEPASS_FLOAT16})
      .expect_shape({kAny, heads, kDeltaHeadSize, kDeltaHeadSize});
  check_state_layout(states);
  return {.keys = states.strided(),
          .value_stride = states.stride(3),
          .slots = states.count(0),
          .dtype = states.dtype()};
}

DecayForm check_decay_form(const onepass_delta_layer& layer, const Tensor& a_log) {
  require_finite("lower_bound", layer.lower_bound);
  if (layer.lower_bound > 0) reject("lower_bound", "a negative number", layer.lower_bound);
  if (layer.lower_bound == 0) return a_log ? DecayForm::kSoftplus : DecayForm::kActivated;
  if (!a_log) reject("a_log", "a tensor, since lower_bound is given", "none");
  return DecayForm::kBounded;
}

}  // namespace

void check_convolution(const Tensor& weight, const Tensor& bias, const Tensor& states,
                       onepass_dtype dtype, int channels, int columns) {
  weight.expect_dtype({dtype, ONEPASS_FLOAT32})
      .expect_shape({channels, kConvWidth})
      .expect_contiguous();
  bias.expect_dtype({dtype, ONEPASS_FLOAT32}).expect_shape({channels}).expect_contiguous();
  // Neither 16-bit type holds all values of the other, so a history in it would change results.
  states.expect_dtype({dtype, ONEPASS_FLOAT32}).expect_shape({kAny, channels, kAny});
  if (states && states.size(2) < columns) {
    reject("conv_states", concat("at least ", columns, " columns"), states.size(2));
  }
}

void check_state_layout(const Tensor& states) {
  if (states.empty()) return;
  if (states.stride(-2) != 1 && states.stride(-1) != 1) {
    reject(states.name(), "stride 1 on one of the last two axes", list_text(states.strides()));
  }
  auto address_bits = reinterpret_cast<uintptr_t>(states.data());
  for (int axis = 0; axis < states.rank(); ++axis) {
    if (states.size(axis) == 1 || (axis >= states.rank() - 2 && states.stride(axis) == 1)) continue;
    address_bits |= states.stride(axis) * element_bytes(states.dtype());
  }
  if (address_bits % 16 != 0) {
    reject(states.name(), "rows that start at multiples of 16 bytes",
           concat("address ", states.data(), " and strides ", list_text(states.strides())));
  }
}

void expect_with(const Tensor& needed, const Tensor& given) {
  if (given && !needed) {
    reject(needed.name(), concat("a tensor, since ", given.name(), " is given"), "none");
  }
}

void check_sequence_count(int sequences, int heads) {
  if (sequences > kMaxCount / heads)
    reject("slots", concat("at most ", kMaxCount / heads, " sequences of ", heads, " heads"),
           sequences);
}

CheckedLayer::CheckedLayer(const onepass_delta_layer* layer, const onepass_delta_tensors* tensors,
                           Call& call, Access pools)
    : layer_(read_versioned("layer", layer)), tensors_(read_versioned("tensors", tensors)) {
  const Tensor q = call.required("q", tensors_.q);
  const Tensor k = call.required("k", tensors_.k);
  const Tensor v = call.required("v", tensors_.v);
  const Tensor& gate = gate_ = call.required("gate", tensors_.gate);
  const Tensor beta = call.required("beta", tensors_.beta);
  const Tensor& z = z_ = call.optional("z", tensors_.z);
  const Tensor out = call.required("out", tensors_.out, Access::kWrite);
  const Tensor states = call.required("states", tensors_.states, pools);
  conv_states_ = call.optional("conv_states", tensors_.conv_states, pools);
  conv_slots_ = call.optional("conv_slots", tensors_.conv_slots);
  conv_weight_ = call.optional("conv_weight", layer_.conv_weight);
  conv_bias_ = call.optional("conv_bias", layer_.conv_bias);
  const Tensor a_log = call.optional("a_log", layer_.a_log);
  const Tensor dt_bias = call.optional("dt_bias", layer_.dt_bias);
  const Tensor norm_weight = call.optional("norm_weight", layer_.norm_weight);

  q.expect_activation_dtype().expect_shape({kAny, kAny, kDeltaHeadSize});
  const onepass_dtype dtype = q.dtype();
  const int tokens = q.count(0);
  const int qk_heads = q.count(1);
  if (qk_heads == 0) reject("q", "at least 1 head", 0);
  k.expect_shape(q.shape());
  const int heads = v.expect_shape({tokens, kAny, kDeltaHeadSize}).count(1);
  if (heads == 0 || heads % qk_heads != 0) {
    reject("v", concat("a head count that is a multiple of q's ", qk_heads), heads);
  }
  if (heads > kMaxHeads) reject("v", concat("at most ", kMaxHeads, " heads"), heads);
  for (const Tensor& tensor : {z, out}) tensor.expect_shape(v.shape());
  for (const Tensor& tensor : {q, k, v, z, out})
    tensor.expect_dtype({dtype}).expect_contiguous_rows();

  const bool scalar_gate = gate.rank() == 2;
  gate.expect_shape(v.shape().first(scalar_gate ? 2 : 3));
  if (!scalar_gate) gate.expect_contiguous_rows();
  beta.expect_shape({tokens, heads});
  a_log.expect_shape({heads}).expect_contiguous();
  dt_bias.expect_shape({scalar_gate ? heads : heads * kDeltaHeadSize}).expect_contiguous();
  norm_weight.expect_shape({kDeltaHeadSize}).expect_contiguous();
  for (const Tensor& tensor : {gate, beta, a_log, dt_bias, norm_weight}) {
    tensor.expect_dtype({dtype, ONEPASS_FLOAT32});
  }
  check_convolution(conv_weight_, conv_bias_, conv_states_, dtype,
                    (2 * qk_heads + heads) * kDeltaHeadSize, kHistoryLength);
  expect_with(conv_states_, conv_weight_);
  for (const Tensor& tensor : {conv_bias_, conv_states_, conv_slots_})
    expect_with(conv_weight_, tensor);
  expect_with(a_log, dt_bias);
  expect_with(norm_weight, z);
  require_finite("scale", layer_.scale);
  // Structs start zeroed, and a forgotten scale would give only zeros.
  if (layer_.scale == 0) reject("scale", "a factor other than 0, such as 1 / sqrt(128)", 0);
  require_not_negative("norm_eps", layer_.norm_eps);
  const int32_t activation = layer_.gate_activation;
  if (activation != ONEPASS_GATE_SILU && activation != ONEPASS_GATE_SIGMOID) {
    reject("gate_activation", "a onepass_gate_activation", activation);
  }

  const StatePool pool = check_states(states, heads);
  const int conv_slot_count = conv_states_ ? conv_states_.count(0) : 0;
  const PaddingSlot padding(tensors_.padding_slot,
                            conv_states_ ? std::min(pool.slots, conv_slot_count) : pool.slots);

  params_ = {.inputs = {q.strided(), k.strided(), v.strided()},
             .gate = by_token_and_head(gate),
             .beta = by_token_and_head(beta),
             .z = z.strided(),
             .out = out.strided(),
             .states = pool,
             .conv_states = {conv_states_.strided(), conv_states_.dtype()},
             .conv_slots = {conv_slots_.integers(), padding},
             .conv_weight = conv_weight_.float_array(),
             .conv_bias = conv_bias_.float_array(),
             .a_log = a_log.float_array(),
             .dt_bias = dt_bias.float_array(),
             .norm_weight = norm_weight.float_array(),
             .norm = RmsFormula::of(kDeltaHeadSize, layer_.norm_eps),
             .group = Divisor(heads / qk_heads),
             .conv_slot_count = conv_slot_count,
             .tokens = tokens,
             .heads = heads,
             .qk_heads = qk_heads,
             .scale = layer_.scale,
             .lower_bound = layer_.lower_bound,
             .dtype = dtype,
             .decay_form = check_decay_form(layer_, a_log),
             .scalar_gate = scalar_gate,
             .normalize = !layer_.skip_qk_norm,
             .activate_beta = !layer_.skip_beta_activation,
             .sigmoid_gate = activation == ONEPASS_GATE_SIGMOID};
}

void CheckedLayer::expect_sequences(int sequences, int conv_columns) const {
  check_sequence_count(sequences, params_.heads);
  conv_slots_.expect_index_dtype().expect_shape({sequences});
  check_convolution(conv_weight_, conv_bias_, conv_states_, params_.dtype,
                    (2 * params_.qk_heads + params_.heads) * kDeltaHeadSize, conv_columns);
}

CheckpointSlots CheckedCheckpoints::check(const CheckedLayer& layer, int sequences,
                                          int64_t entries) const {
  for (const Tensor& tensor : {conv_slots_, mask_}) expect_with(slots_, tensor);
  if (slots_) expect_with(conv_slots_, layer.conv_slots());
  slots_.expect_index_dtype().expect_shape({sequences, entries});
  conv_slots_.expect_index_dtype().expect_shape(slots_.shape());
  mask_.expect_dtype({ONEPASS_BOOL, ONEPASS_INT32, ONEPASS_INT64}).expect_shape(slots_.shape());
  return {.states = layer.slots(slots_),
          .conv_states = layer.slots(conv_slots()),
          .mask = mask_.integers()};
}

void CheckedCheckpoints::check_ranges(const ValueChecker& checker, const DeltaParams& layer) const {
  const std::vector<int64_t> mask = checker.read(mask_);
  const auto check_pool = [&](const Tensor& tensor, int size) {
    const std::vector<int64_t> slots = checker.read(tensor);
    for (int64_t i = 0; i < std::ssize(slots); ++i) {
      if ((mask_ && mask[i] <= 0) || (slots[i] >= -1 && slots[i] < size)) continue;
      reject(concat(tensor.name(), "[", i / tensor.size(1), ", ", i % tensor.size(1), "]"),
             concat("-1 to ", size - 1), slots[i]);
    }
  };
  check_pool(slots_, layer.states.slots);
  if (layer.conv_weight) check_pool(conv_slots(), layer.conv_slot_count);
}

void SlotWriters::write(const Tensor& tensor, int sequence, int64_t slot) {
  read(tensor, sequence, slot);
  if (slot >= 0) writers_[slot] = sequence;
}

void SlotWriters::write_once(const Tensor& tensor, int sequence, int64_t slot) {
  const bool repeated = writers_.contains(slot);
  write(tensor, sequence, slot);
  if (repeated) reject(concat(tensor.name(), "[", sequence, "]"), "each slot at most once", slot);
}

void SlotWriters::read(const Tensor& tensor, int sequence, int64_t slot) const {
  const auto found = writers_.find(slot);
  if (found == writers_.end() || found->second == sequence) return;
  reject(concat(tensor.name(), "[", sequence, "]"),
         concat("a slot that sequence ", found->second, " does not write"), slot);
}

}  // namespace onepass
