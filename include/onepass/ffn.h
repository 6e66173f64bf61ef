/* A gated feed-forward layer: its activation alone, or fused with its FP8 matrix products. */
#ifndef ONEPASS_FFN_H_
#define ONEPASS_FFN_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/*   g   = min(gate, limit)
 *   u   = clamp(up, -limit, limit), plus 1 if `up_plus_one`
 *   a   = R(g / (1 + exp(-alpha * g)))
 *   out = R(a * u), then quantised if `scales` is given
 *
 * NaN passes through the clamps. The width I is a multiple of 8, and of 128 for FP8 output.
 * Activations are float16 or bfloat16, with a contiguous last axis and leading axes that reduce to
 * at most two strides. */
typedef struct onepass_swiglu_args {
  size_t struct_size;
  onepass_tensor gate_up; /* [..., 2 I], gate first; or [..., I], the gate alone, with `up`. */
  onepass_tensor up;      /* Optional [..., I]. */

  /* Optional index tensor [E], for inputs of shape [E, M, ...]: only the first counts[e] rows of
   * expert e are read or written. A count is from 0 to M; on CUDA, a bad one makes all
   * M rows NaN. */
  onepass_tensor counts;

  onepass_tensor out;    /* [..., I], in the input's type; e4m3 with `scales`. With `up`, it may be
                            `gate_up` itself. */
  onepass_tensor scales; /* Optional. See onepass_fp8_options. */
  float limit;           /* 0 stands for no limit. */
  float alpha;           /* 0 stands for 1. */
  bool up_plus_one;
  bool skip_activation_rounding; /* Keep `a` in float32. */
  bool skip_product_rounding;    /* Quantise a * u from float32. */
  onepass_fp8_options fp8;

  /* If not 0, and without `ue8m0`, quantise as SGLang and LightLLM do: scale = amax * (1 / 448) and
   * code = e4m3(y * (448 * (1 / amax))), with amax at least its floor. That is as accurate, but
   * ties fall differently. On CUDA 1 / amax is the hardware's approximation, as theirs is. The
   * flag's 64 bits keep it out of the padding at the end of a shorter struct. */
  int64_t multiply_by_inverse;
} onepass_swiglu_args;

ONEPASS_API onepass_status onepass_swiglu_query(const onepass_swiglu_args* args,
                                                onepass_needs* needs);
ONEPASS_API onepass_status onepass_swiglu(const onepass_swiglu_args* args,
                                          const onepass_context* context);

/* The first half of a block-scaled FP8 feed-forward layer. With P for the product below,
 *
 *   out, scales = swiglu(R(P(x, gate)), R(P(x, up))), quantised
 *
 *   P(x, w)[t, n] = sum over the groups j of 128 columns of
 *                   (x_scales[t, j] * w_scales[n / 128, j]) * (the codes' dot product in group j)
 *
 * Only `out` and `scales` reach memory. On CUDA a group's dot product has the tensor cores'
 * precision, about 14 bits, and the order of the groups' sum depends on the shapes.
 *
 * The hidden size K and the width I are multiples of 128. Rows of `x`, the weights and `out` are
 * contiguous and aligned to 16 bytes, and leading axes reduce to one stride. Scales that are read
 * are float32, with any strides along their last two axes. A weight's may also be bfloat16, or
 * e8m0 as uint8: byte e stands for 2^(e - 127), and 255 for NaN. */
typedef struct onepass_fp8_gate_up_args {
  size_t struct_size;
  onepass_tensor x;        /* [..., K]: e4m3; or float16 or bfloat16, to be quantised by `fp8`. */
  onepass_tensor x_scales; /* [..., K / 128], if `x` is e4m3. */
  onepass_tensor gate_up_weight; /* e4m3 [2 I, K], gate first; or [I, K], with `up_weight`. */
  onepass_tensor gate_up_scales; /* One for each block of 128 x 128 weights. */
  onepass_tensor up_weight;      /* Optional e4m3 [I, K]. */
  onepass_tensor up_scales;      /* With `up_weight`. */
  onepass_tensor out;            /* e4m3 [..., I] */
  onepass_tensor scales;         /* See onepass_fp8_options. */

  /* The onepass_dtype that R rounds to. 0 stands for that of a 16-bit `x`, or for bfloat16. */
  int32_t activation_dtype;

  /* As in onepass_swiglu_args. */
  float limit;
  float alpha;
  bool up_plus_one;
  bool skip_activation_rounding;
  bool skip_product_rounding;
  onepass_fp8_options fp8;
  int64_t multiply_by_inverse; /* For a 16-bit x too. */
} onepass_fp8_gate_up_args;

ONEPASS_API onepass_status onepass_fp8_gate_up_query(const onepass_fp8_gate_up_args* args,
                                                     onepass_needs* needs);
ONEPASS_API onepass_status onepass_fp8_gate_up(const onepass_fp8_gate_up_args* args,
                                               const onepass_context* context);

/* The whole layer: out = R(P(the result of onepass_fp8_gate_up, down)).
 *
 * Arguments are as above. R rounds to the type of `out`, which a 16-bit `x` must share. */
typedef struct onepass_fp8_ffn_args {
  size_t struct_size;
  onepass_tensor x;
  onepass_tensor x_scales;
  onepass_tensor gate_up_weight;
  onepass_tensor gate_up_scales;
  onepass_tensor up_weight;
  onepass_tensor up_scales;
  onepass_tensor down_weight; /* e4m3 [K, I] */
  onepass_tensor down_scales; /* [K / 128, I / 128] */
  onepass_tensor out;         /* float16 or bfloat16 [..., K]. It may be a 16-bit `x` itself. */
  float limit;
  float alpha;
  bool up_plus_one;
  bool skip_activation_rounding;
  bool skip_product_rounding;
  onepass_fp8_options fp8;
  int64_t multiply_by_inverse;
} onepass_fp8_ffn_args;

ONEPASS_API onepass_status onepass_fp8_ffn_query(const onepass_fp8_ffn_args* args,
                                                 onepass_needs* needs);
ONEPASS_API onepass_status onepass_fp8_ffn(const onepass_fp8_ffn_args* args,
                                           const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_FFN_H_ */
