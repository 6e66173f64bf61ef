#include "onepass/hyper.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

#include "binding.h"

namespace onepass::torch_bridge {
namespace {

using Sizes = std::span<const int64_t>;

// The library's own is hidden behind the C API.
std::string listed(Sizes values) {
  std::string text;
  for (const int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

// Views the axes that `streams` has before [4, D], such as [B, S], as the C API's one axis [T]. The
// argument has those axes too, and then `own_axes` more.
onepass_tensor merge_token_axes(const Argument& argument, int32_t own_axes) {
  const onepass_tensor view = to_tensor(argument);
  if (argument.is_none()) return view;
  const Tensor& streams = argument.first_tensor;
  const auto axes = static_cast<int32_t>(streams.dim() - 2);
  if (axes == 1 || axes < 0) return view;  // The C API judges these as they are.

  const Sizes tokens(streams.sizes().data(), axes);
  if (view.rank != axes + own_axes || !std::ranges::equal(tokens, Sizes(view.shape, axes))) {
    argument.reject(std::to_string(axes + own_axes) + " axes that start " + listed(tokens),
                    "shape " + listed(Sizes(view.shape, view.rank)));
  }
  onepass_tensor result = view;
  result.rank = 1 + own_axes;
  std::copy_n(view.shape + axes, own_axes, result.shape + 1);
  std::copy_n(view.strides + axes, own_axes, result.strides + 1);

  int64_t count = 1;
  int64_t stride = 0;
  const bool is_empty = std::ranges::count(tokens, 0) > 0;
  for (int32_t axis = axes - 1; axis >= 0; --axis) {
    if (count == 1) {
      stride = view.strides[axis];
    } else if (!is_empty && view.shape[axis] > 1 && view.strides[axis] != count * stride) {
      argument.reject("leading axes that can be viewed as one",
                      "strides " + listed(Sizes(view.strides, view.rank)));
    }
    count *= view.shape[axis];
  }
  result.shape[0] = count;
  result.strides[0] = stride;
  return result;
}

// The same kind of tensor, holding a vector for each token.
constexpr Kind<onepass_tensor> token_vectors(Kind<onepass_tensor> kind) {
  return {kind.schema, [](const Argument& argument) { return merge_token_axes(argument, 1); }};
}

// The same kind of tensor, holding a matrix for each token.
constexpr Kind<onepass_tensor> token_matrices(Kind<onepass_tensor> kind) {
  return {kind.schema, [](const Argument& argument) { return merge_token_axes(argument, 2); }};
}

constexpr Kind<int32_t> kRounds{{Type::kInt}, to_int32};

struct HyperConnection : Operation<onepass_hyper_connection_args, onepass_hyper_connection_query,
                                   onepass_hyper_connection> {
  static constexpr const char* kName = "hyper_connection";

  void fields(auto& field) {
    field("streams", args.streams, token_matrices(kRead));
    field("update", args.update, or_none(token_vectors(kRead)));
    field("post", args.post, or_none(token_vectors(kRead)), "mix.post");
    field("comb", args.comb, or_none(token_matrices(kRead)), "mix.comb");
    field("new_streams", args.new_streams, or_none(token_matrices(kWrite)), "out[0]");
    field("out", args.out, or_none(token_vectors(kWrite)), "out[1]");
    field("next_post", args.next_post, or_none(token_vectors(kWrite)), "out[2].post");
    field("next_comb", args.next_comb, or_none(token_matrices(kWrite)), "out[2].comb");
    field("weight", args.weight, or_none(kRead));
    field("bias", args.bias, or_none(kRead));
    field("scale", args.scale, or_none(kRead));
    field("norm_weight", args.norm_weight, or_none(kRead));
    field("mix_eps", args.mix_eps, kFloat);
    field("streams_eps", args.streams_eps, kFloat);
    field("norm_eps", args.norm_eps, kFloat);
    field("sinkhorn_rounds", args.sinkhorn_rounds, kRounds);
    constexpr auto kRarelyWritten = with_default(or_none(token_vectors(kWrite)), "None");
    field("out_codes", args.out_codes, kRarelyWritten, "fp8_out[0]");
    field("out_scales", args.out_scales, kRarelyWritten, "fp8_out[1]");
    fp8_fields(field, args.fp8);
    field("multiply_by_inverse", args.multiply_by_inverse, with_default(kWideFlag, "False"));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(onepass, library) { bind<HyperConnection>(library); }

}  // namespace onepass::torch_bridge
