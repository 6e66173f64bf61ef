/* The whole onepass C API. Start with core.h. */
#ifndef ONEPASS_ONEPASS_H_
#define ONEPASS_ONEPASS_H_

#include "onepass/attention.h"
#include "onepass/core.h"
#include "onepass/delta.h"
#include "onepass/ffn.h"
#include "onepass/hyper.h"
#include "onepass/linear.h"
#include "onepass/moe.h"
#include "onepass/norm.h"
#include "onepass/select.h"

#endif /* ONEPASS_ONEPASS_H_ */
