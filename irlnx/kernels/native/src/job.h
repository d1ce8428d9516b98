// What a call for a backward induction asks for. The enumerations have twins in `recursions.py` and
// `calls.py`.

#pragma once

#include <cstdint>

#include "operands.h"

namespace irlnx {

enum class Query : int32_t {
  kQ,           // Q.
  kPullback,    // The gradient of sum(weights * Q).
  kLikelihood,  // The log-likelihood, with the weights as the counts of each choice.
  kGradient,    // The log-likelihood and its gradient.
};

enum class Criterion : int32_t {
  kPlan,
  kNaive,
  kSophisticated,
  kMean,
  kMax,
  kMin,
  kVariance,
  kSharpe,
};

inline bool is_aggregator(Criterion criterion) { return criterion >= Criterion::kMean; }

// The shape of a sophisticated agent's discount: see `stances.LinearDiscount`.
struct Terms {
  int32_t count;
  int32_t tabulated;
};

// The facts that all members share, in the order in which `Planner.settings` lists them.
struct Settings {
  int32_t steps;      // Backward steps in all states. Zero asks for one pass over an acyclic world.
  int32_t times;      // How many of the first times' Q are observed.
  int32_t boltzmann;  // Whether a smooth backup is the policy's mean Q, and not the logsumexp.
  int32_t has_lapse;
  Criterion criterion;
  Terms own;       // A naive agent uses only its count, for the number of offsets.
  Terms believed;  // Its count is zero unless the agent is partly naive.
};

// An input, and the direction in which to differentiate. An absent tangent is zero.
struct Input {
  Operand value;
  Operand tangent;
};

struct Job {
  Batch batch;
  Settings settings;
  Query query;
  bool is_double;
  bool has_tangents;  // If so, every output is the derivative of what the query asks for.

  Operand pair;         // [transitions]: the state and the action, as s * A + a.
  Operand target;       // [transitions]: the next state.
  Operand probability;  // [transitions]
  Operand allowed;      // [A, S]
  Operand terminal;     // [S]
  Input reward;         // [A, S]
  Input parameters;     // Beta at each time, the lapse, the sharpness, and then the criterion's.
  Input weights;        // [times, A, S]

  Operand q;  // [times, A, S]
  Operand log_likelihood;
  Operand reward_gradient;
  Operand parameter_gradient;  // It may be absent, which saves time.
};

// Fills the job's outputs. It throws if the world is malformed or memory runs out.
void run(const Job& job);

}  // namespace irlnx
