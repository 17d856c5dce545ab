// The one translation unit. It is built once for each instruction set, each time into a library of its own,
// so that the linker cannot hand code for one to another.
#include "compete.h"
#include "norms.h"
#include "step.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define QUOTED(text) #text
#define TEXT_OF(macro) QUOTED(macro)

EXPORT Index somcaps_step_forward(const Call* call) { return soft_step(*call, false); }
EXPORT Index somcaps_step_backward(const Call* call) { return soft_step(*call, true); }
EXPORT Index somcaps_compete(const Call* call) { return compete(*call); }
EXPORT Index somcaps_norm_forward(const Call* call) { return normalize(*call, false); }
EXPORT Index somcaps_norm_backward(const Call* call) { return normalize(*call, true); }
EXPORT const char* somcaps_fingerprint() { return TEXT_OF(SOMCAPS_FINGERPRINT); }
