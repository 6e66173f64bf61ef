// The arguments that mtp_norm and mtp_project share.
#pragma once

#include "core/call.h"
#include "ops/norm/norm.h"

namespace onepass {

struct MtpInputs {
  Tensor embeddings;
  MtpNormParams params;  // Without `out`.
  bool aligned;
};

template <typename Args>
MtpInputs check_mtp_inputs(const Args& args, Call& call) {
  const Access input_access = args.write_back ? Access::kWrite : Access::kRead;
  const Tensor embeddings = call.required("embeddings", args.embeddings, input_access);
  const Tensor hidden = call.required("hidden", args.hidden, input_access);
  const Tensor embedding_weight = call.required("embedding_weight", args.embedding_weight);
  const Tensor hidden_weight = call.required("hidden_weight", args.hidden_weight);
  const Tensor final_weight = call.optional("final_weight", args.final_weight);
  const Tensor positions = call.optional("positions", args.positions);

  const RmsFormula formula = check_rms_formula(embeddings, args.eps, args.unit_offset);
  const onepass_dtype dtype = embeddings.dtype();
  hidden.expect_dtype({dtype}).expect_shape(embeddings.shape()).expect_contiguous_rows();
  embedding_weight.expect_dtype({dtype, ONEPASS_FLOAT32});
  for (const Tensor& weight : {embedding_weight, hidden_weight, final_weight})
    weight.expect_dtype({embedding_weight.dtype()})
        .expect_shape({formula.width})
        .expect_contiguous();
  positions.expect_index_dtype().expect_shape(embeddings.shape().first(embeddings.rank() - 1));

  return {.embeddings = embeddings,
          .params = {.embeddings = embeddings.rows(),
                     .hidden = hidden.rows(),
                     .embedding_weight = embedding_weight.float_array(),
                     .hidden_weight = hidden_weight.float_array(),
                     .final_weight = final_weight.float_array(),
                     .positions = positions.integers(),
                     .formula = formula,
                     .rows = embeddings.row_count(),
                     .dtype = dtype,
                     .write_back = args.write_back},
          .aligned = all_rows_aligned(
              {embeddings, hidden, embedding_weight, hidden_weight, final_weight})};
}

}  // namespace onepass
