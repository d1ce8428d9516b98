// One thread's copy of the agent: its recursion, its choices, and scratch for one block of states.

#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "job.h"
#include "stances.h"
#include "statistics.h"

namespace irlnx {

// Returns how many columns of values a state has at `time`. An offset stands for an earlier self,
// so there are never more of them than steps so far.
inline int columns_at(const Settings& settings, int time) {
  if (time == 0) return 0;
  switch (settings.criterion) {
    case Criterion::kNaive:
      return std::min(settings.own.count, time);
    case Criterion::kSophisticated:
      if (settings.own.tabulated && settings.believed.count == 0) {
        return std::min(settings.own.count, time);
      }
      return settings.own.count + settings.believed.count;
    case Criterion::kMean:
      return 2;
    case Criterion::kVariance:
    case Criterion::kSharpe:
      return 3;
    default:
      return 1;
  }
}

template <class Number>
struct Agent {
  using Real = typename Number::Real;

  Agent(const Settings& settings, int n_actions, size_t n_parameters, bool are_learnt)
      : parameters(n_parameters, are_learnt),
        choices(n_actions, parameters, settings.has_lapse, settings.times),
        backup(n_actions, parameters, settings.times + 1, settings.boltzmann),
        recursion(make_recursion(settings, n_actions, settings.times + 2)),
        q(n_actions),
        d_q(n_actions),
        weights(n_actions) {}

  Parameters<Number> parameters;
  Choices<Number> choices;
  Backup<Number> backup;
  std::unique_ptr<Recursion<Number>> recursion;

  ByAction<Number> q;
  ByAction<Number> d_q;
  ByAction<Number> weights;
  std::vector<Number> now;  // The block's own columns, or their adjoints.
  std::vector<Number> later;
  std::vector<Number> d_later;

 private:
  template <template <class> class Kind, class... Arguments>
  static std::unique_ptr<Recursion<Number>> make(Arguments&&... arguments) {
    return std::make_unique<Kind<Number>>(std::forward<Arguments>(arguments)...);
  }

  // Builds the recursion, whose own parameters begin at `first`.
  std::unique_ptr<Recursion<Number>> make_recursion(const Settings& settings, int n_actions,
                                                    int first) {
    const Terms own = settings.own;
    const auto schedule = [&](int length) {
      return Schedule<Number>(n_actions, parameters, first, length);
    };
    switch (settings.criterion) {
      case Criterion::kPlan:
        return make<Plan>(schedule(settings.steps), backup);
      case Criterion::kNaive:
        return make<Naive>(n_actions, own.count, schedule(own.count + 1), backup);
      case Criterion::kSophisticated:
        return make<Sophisticated>(n_actions, parameters, first, own, settings.believed, backup);
      case Criterion::kMean:
        return make<Mean>(n_actions, parameters, first, backup);
      case Criterion::kMax:
        return make<Extreme>(n_actions, parameters, first, backup, Real(1));
      case Criterion::kMin:
        return make<Extreme>(n_actions, parameters, first, backup, Real(-1));
      case Criterion::kVariance:
        return make<Variance>(n_actions, parameters, first, backup, false);
      case Criterion::kSharpe:
        return make<Variance>(n_actions, parameters, first, backup, true);
    }
    throw std::invalid_argument("The criterion is unknown.");
  }
};

}  // namespace irlnx
