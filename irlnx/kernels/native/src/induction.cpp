// Divides a job among threads.

#include "induction.h"

#include <algorithm>
#include <memory>
#include <vector>

namespace irlnx {
namespace {

// The least work that repays starting a thread, in backups of one column of one state.
constexpr double kWorthAThread = 2e4;

// The most bytes that a thread may hold in order to solve a member by itself.
constexpr double kLargestOwnTape = 1 << 26;

template <class Number>
void run_in(const Job& job) {
  const int64_t members = job.batch.size();
  const double n_states = job.terminal.size;
  const int steps = std::max(job.settings.steps, 1);
  const double columns = columns_at(job.settings, job.settings.steps > 0 ? steps : INT32_MAX);
  const double work = n_states * steps * columns + 0.25 * job.probability.size;
  const int threads = std::min<double>(1 + members * work / kWorthAThread, Team::kMostTasks);

  // Threads that share a member meet after every stage, so each needs a few chunks of it.
  const double chunk = Layout<typename Number::Real>::kChunkBlocks * Induction<Number>::kWidth;
  const int sharers = std::clamp<double>(n_states / (2 * chunk), 1, threads);
  const bool is_small = work * kPlanes<Number> * sizeof(typename Number::Real) <= kLargestOwnTape;
  const bool fill_the_cores = members >= std::min(2 * sharers, 2 * idle_cores.load());
  if (members == 1 || (sharers > 1 && !(is_small && fill_the_cores))) {
    Team team(sharers);
    Induction<Number> induction(job);
    for (int64_t member = 0; member < members; member++) induction.solve(member, team);
    return;
  }

  Team team(std::min<int64_t>(threads, members));
  std::vector<std::unique_ptr<Induction<Number>>> inductions(team.size());
  const int shares = std::min<int64_t>(members, 8 * std::min(team.size(), Team::kMostTasks / 8));
  team.each(shares, [&](int share, int worker) {
    if (!inductions[worker]) inductions[worker] = std::make_unique<Induction<Number>>(job);
    Team alone;
    for (int64_t member = share * members / shares; member < (share + 1) * members / shares;
         member++) {
      inductions[worker]->solve(member, alone);
    }
  });
}

}  // namespace

void run(const Job& job) {
  if (job.batch.size() == 0) return;
  if (job.has_tangents) {
    job.is_double ? run_in<Dual<double>>(job) : run_in<Dual<float>>(job);
  } else {
    job.is_double ? run_in<Lanes<double>>(job) : run_in<Lanes<float>>(job);
  }
}

}  // namespace irlnx
