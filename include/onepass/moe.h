/* A routed mixture of experts: its router, and its experts in the layouts that engines have. */
#ifndef ONEPASS_MOE_H_
#define ONEPASS_MOE_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ONEPASS_MAX_EXPERTS = 1024, ONEPASS_MAX_ROUTES = 32, ONEPASS_MAX_EXPERT_GROUPS = 32 };

typedef enum onepass_score {
  ONEPASS_SCORE_SIGMOID = 0,
  ONEPASS_SCORE_SOFTMAX = 1, /* Over all experts. */
  ONEPASS_SCORE_SQRT_SOFTPLUS = 2
} onepass_score;

/* Chooses k of the E experts for each token, and weights them:
 *
 *   s       = score(x[t] * transpose(weight) + logit_bias)
 *   ids     = the k experts with the largest s + bias
 *   weights = scale * s[ids] / (sum(s[ids]) + 1e-20)
 *
 * The ids are distinct and in falling rank. Of equals the lower id comes first, and NaN comes last.
 * On CUDA the order of a logit's sum depends on the shapes, but on no value of another token. */
typedef struct onepass_route_args {
  size_t struct_size;

  /* [T, H], float16 or bfloat16, with H a multiple of 8. Its rows, and those of `weight`, are
   * contiguous and start at multiples of 16 bytes. */
  onepass_tensor x;

  onepass_tensor weight;     /* [E, H], float32 or in x's type. E is up to ONEPASS_MAX_EXPERTS. */
  onepass_tensor bias;       /* Optional, contiguous [E], float32 or in x's type. */
  onepass_tensor logit_bias; /* Likewise. */

  /* Optional index tensors [V, k] and [T], for hash routing: ids = table[token_ids[t]]. It takes no
   * `bias` and no groups. A token id that is no row of the table, or an entry that is no expert,
   * gives an absent route: the id -1 and the weight 0. */
  onepass_tensor table;
  onepass_tensor token_ids;

  /* Optional index tensor with one element. The tokens from that number on are padding, and all
   * their routes are absent. */
  onepass_tensor token_count;

  /* float32 and int32 [T, k], or [T, k + 1] with `shared_weight`. Their last axes are contiguous.
   */
  onepass_tensor weights;
  onepass_tensor ids;

  onepass_tensor logits; /* Optional output, float32 [T, E] with a contiguous last axis. */

  int32_t k;     /* From 1 to ONEPASS_MAX_ROUTES. */
  int32_t score; /* onepass_score */

  /* The experts are `groups` equal runs of at least two, each ranked by the sum of its two largest
   * s + bias. The scores outside the best `top_groups` count as NaN. 0 stands for 1, and for all
   * groups. */
  int32_t groups;
  int32_t top_groups;

  float scale; /* 0 stands for 1. */

  /* Unless 0, each token gets a last route with this weight to expert E, where engines keep a
   * shared expert. */
  float shared_weight;

  bool skip_normalization; /* Leaves out the division. */

  /* Rounds the logits to x's type, and both steps of ONEPASS_SCORE_SQRT_SOFTPLUS. */
  bool round_logits;
} onepass_route_args;

ONEPASS_API onepass_status onepass_route_query(const onepass_route_args* args,
                                               onepass_needs* needs);
ONEPASS_API onepass_status onepass_route(const onepass_route_args* args,
                                         const onepass_context* context);

/* E experts' feed-forward layers, with a hidden size H and a width I that are multiples of 64.
 * Expert e turns a row x into
 *
 *   y = R(down[e] * swiglu(R(gate[e] * x), R(up[e] * x)))
 *
 * The weights are [E, 2 I, H], gate first, and [E, H, I], with E up to ONEPASS_MAX_EXPERTS. Their
 * rows are contiguous and start at multiples of 16 bytes. Both have one of these formats:
 *
 *   16-bit  The result's type, with no scales.
 *   FP8     e4m3, and a scale for each block of 128 x 128, with the types and strides of
 *           ffn.h. The expert is then onepass_fp8_ffn, which also quantises x and the SwiGLU.
 *           H and I are multiples of 128.
 *   MXFP4   uint8 or int8, with half as many columns: two e2m1 codes in a byte, the even column in
 *           the low bits. Each 32 columns of a row have a uint8 scale, 2^(byte - 127). Rows of
 *           scales are contiguous, and the first starts at a multiple of 4 bytes. A weight is
 *           R(code * R(scale)). The byte 0 stands for 0, and a scale above 2^122, or 2^15 in
 *           float16, for NaN. Activations stay in 16 bits.
 *
 * On CUDA the order of each product's sum depends on the shapes, but on no value of another row. */
typedef struct onepass_experts {
  onepass_tensor gate_up_weight;
  onepass_tensor gate_up_scales;
  onepass_tensor down_weight;
  onepass_tensor down_scales;

  /* As in onepass_swiglu_args. The last two matter only with FP8 weights. */
  float limit;
  float alpha;
  bool up_plus_one;
  bool skip_activation_rounding;
  bool multiply_by_inverse;
  onepass_fp8_options fp8;
} onepass_experts;

/* Each token has k *routes*: an expert ids[t][j], and a weight for its result y.
 *
 *   out[t] = R(scale * (sum over j, in order, of weights[t][j] * y) + shared[t])
 *
 * A route is *absent* if its id is not from 0 to the number of experts - 1, or with `expert_map`,
 * if it is not an index of the map or its entry is no expert. An absent route adds nothing,
 * whatever its weight, so that engines can mark padding and other ranks' experts with any such id.
 * A token may name one expert several times. */
typedef struct onepass_moe_args {
  size_t struct_size;

  /* [T, H], in out's type or, with FP8 weights, e4m3. Its rows, and those of `shared` and `out`,
   * are contiguous and start at multiples of 16 bytes. */
  onepass_tensor x;
  onepass_tensor x_scales; /* For e4m3: float32 [T, H / 128], with any strides. */

  /* [T, k], float32 or in out's type, with a contiguous last axis. k is from 1 to
   * ONEPASS_MAX_ROUTES. */
  onepass_tensor weights;

  onepass_tensor ids;         /* Index tensor [T, k]. */
  onepass_tensor expert_map;  /* Optional index tensor, from each id to one of the E experts. */
  onepass_tensor token_count; /* As in onepass_route_args. */
  onepass_experts experts;
  onepass_tensor shared; /* Optional, like out: the result of a shared expert. */

  /* [T, H], float16 or bfloat16. It may be `x` or `shared` itself, but not both. */
  onepass_tensor out;

  float scale; /* 0 stands for 1. */

  /* These three are not for FP8 weights. The biases are optional [E, 2 I] and [E, H], float32 or in
   * out's type, with any strides. Each is added to its row's sum before that is rounded. */
  onepass_tensor gate_up_bias;
  onepass_tensor down_bias;

  /* In the gate-up's weights, scales and bias, even rows are the gate and odd ones the up. */
  bool interleaved;
} onepass_moe_args;

ONEPASS_API onepass_status onepass_moe_query(const onepass_moe_args* args, onepass_needs* needs);
ONEPASS_API onepass_status onepass_moe(const onepass_moe_args* args,
                                       const onepass_context* context);

/* The experts on rows that are already grouped by expert, as an all-to-all such as DeepEP's leaves
 * them. Each row r of an expert gets out[r] = y, or R(weights[r] * y). Other rows of `x` are not
 * used, and other rows of `out` are left as they are.
 *
 * A count or an end that breaks its rule is a bad value, and makes all of `out` NaN. */
typedef struct onepass_grouped_ffn_args {
  size_t struct_size;

  /* [E, M, H] with `counts`, or [R, H] with `ends`; otherwise as in onepass_moe_args. The first two
   * of three axes reduce to one stride, as must those of `out`. */
  onepass_tensor x;
  onepass_tensor x_scales;

  /* Exactly one of these index tensors [E] is given. Expert e has the first counts[e] of its M
   * rows. Or its rows stop at ends[e], and start at ends[e - 1] rounded up to `alignment`. An
   * expert without rows may also repeat the end before it. */
  onepass_tensor counts;
  onepass_tensor ends;

  onepass_tensor weights; /* Optional, one for each row of x, float32 or in out's type. */
  onepass_experts experts;
  onepass_tensor out; /* x's shape, float16 or bfloat16. It may be `x` itself. */
  int32_t alignment;  /* Only with `ends`. 0 stands for 1. */

  /* As in onepass_moe_args. */
  onepass_tensor gate_up_bias;
  onepass_tensor down_bias;
  bool interleaved;
} onepass_grouped_ffn_args;

ONEPASS_API onepass_status onepass_grouped_ffn_query(const onepass_grouped_ffn_args* args,
                                                     onepass_needs* needs);
ONEPASS_API onepass_status onepass_grouped_ffn(const onepass_grouped_ffn_args* args,
                                               const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_MOE_H_ */
