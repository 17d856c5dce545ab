// The one translation unit. It is built once for each instruction set, each time into a library of its own,
// so that the linker cannot hand code for one to another.
#include "map_step.h"
#include "nearest.h"
#include "norms.h"
#include "rule.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define QUOTED(text) #text
#define TEXT_OF(macro) QUOTED(macro)

// Each returns how many floats of workspace it needs, and runs only if it has been given them or needs none.
EXPORT Index somcaps_rule_forward(const Call* call) { return Rule(*call, false).run(); }
EXPORT Index somcaps_rule_backward(const Call* call) { return Rule(*call, true).run(); }
EXPORT Index somcaps_compete(const Call* call) { return compete(*call); }
EXPORT Index somcaps_map_step(Call* call) { return map_step(*call); }
EXPORT Index somcaps_nearest(const Call* call) {
  return (call->wide ? nearest<double> : nearest<float>)(*call);
}
EXPORT Index somcaps_norm_forward(const Call* call) { return normalize(*call, false); }
EXPORT Index somcaps_norm_backward(const Call* call) { return normalize(*call, true); }
EXPORT const char* somcaps_fingerprint() { return TEXT_OF(SOMCAPS_FINGERPRINT); }
