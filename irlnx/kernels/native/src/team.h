// Sharing rounds of short tasks among threads, in a way that survives a busy machine.
//
// There is no barrier. Each thread claims tasks until none is left, so a round waits only for tasks
// that have begun, and never for a thread that the system has not scheduled. The caller alone may
// end up doing them all. A task's result must not depend on which thread runs it.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <system_error>
#include <thread>

namespace irlnx {

// The cores that the process may use, less the threads that all calls now have at work.
inline std::atomic<int> idle_cores{1};

class Team {
 public:
  static constexpr int kMostTasks = 256;
  using Task = std::function<void(int task, int worker)>;

  // Makes a team of the caller alone, for a thread that already works in another team.
  Team() = default;

  // Starts helpers until there are `wanted` workers, counting the caller, or no core is idle.
  explicit Team(int wanted) : holds_cores_(true) {
    idle_cores--;
    while (size_ < wanted && hire()) size_++;
  }

  ~Team() {
    if (board_) board_->round = kDismissed;
    if (holds_cores_) idle_cores += size_;
  }

  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int size() const { return size_; }

  // Runs `task(i, worker)` for each i below `count`, and returns when all have ended.
  void each(int count, const Task& task) {
    if (size_ == 1 || count == 1) {
      for (int i = 0; i < count; i++) task(i, 0);
      return;
    }
    Board& board = *board_;
    const Round round{board.round.load().number + 1, uint16_t(count), uint16_t(size_)};
    board.task = &task;
    board.unfinished = count;
    board.round = round;
    board.work(round, 0);
    wait_until([&] { return board.unfinished == 0; });
    if (board.error) std::rethrow_exception(board.error);
  }

 private:
  struct alignas(8) Round {
    uint32_t number;
    uint16_t tasks;
    uint16_t workers;
  };

  static constexpr Round kDismissed{UINT32_MAX, 0, 0};

  // What the workers share. Helpers own it too, since they may outlive the team.
  struct Board {
    struct alignas(64) Claim {
      std::atomic<uint32_t> round{0};  // The last round in which this task was taken.
    };

    alignas(64) std::atomic<Round> round{Round{}};
    const Task* task = nullptr;
    alignas(64) std::atomic<int> unfinished{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error;
    Claim claims[kMostTasks];

    // Does the worker's own share of the tasks, whose data its cache holds. Then it takes what the
    // others have left, from the far ends of their shares.
    void work(Round now, int worker) {
      int done = 0;
      for (int turn = 0; turn < now.workers; turn++) {
        const int owner = (worker + turn) % now.workers;
        const int first = owner * now.tasks / now.workers;
        const int end = (owner + 1) * now.tasks / now.workers;
        for (int i = first; i < end; i++) {
          const int next = turn == 0 ? i : first + end - 1 - i;
          if (claim(next, now)) {
            attempt(next, worker);
            done++;
          } else if (turn > 0) {
            break;
          }
        }
      }
      unfinished -= done;
    }

    bool claim(int i, Round now) {
      uint32_t last = claims[i].round;
      return last < now.number && claims[i].round.compare_exchange_strong(last, now.number);
    }

    void attempt(int i, int worker) {
      try {
        (*task)(i, worker);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
  };

  // Spins for a few microseconds, and then offers the core to other threads between looks.
  template <class Condition>
  static void wait_until(const Condition& condition) {
    for (int64_t looks = 0; !condition(); looks++) {
      if (looks > 4096) std::this_thread::yield();
    }
  }

  static void help(const std::shared_ptr<Board>& board, int worker) {
    for (Round now{}; now.number != kDismissed.number;) {
      wait_until([&] { return board->round.load().number != now.number; });
      now = board->round;
      board->work(now, worker);
    }
  }

  // Starts one more helper, and tells whether that could be done.
  bool hire() {
    if (!board_) board_ = std::make_shared<Board>();
    if (idle_cores-- > 0) {
      try {
        std::thread(help, board_, size_).detach();
        return true;
      } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): go on with fewer.
      }
    }
    idle_cores++;
    return false;
  }

  int size_ = 1;
  bool holds_cores_ = false;
  std::shared_ptr<Board> board_;
};

}  // namespace irlnx
