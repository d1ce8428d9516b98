// Linear systems, for the fixed points of worlds with no horizon. See `linear.py`.
//
// LAPACK would share even a small system among threads that spin while they wait, which is hundreds
// of times slower on a busy machine. Here each factorisation has one thread, and double precision.

#pragma once

#include "operands.h"

namespace irlnx {

// The system (I - J + drift / S) x = b, where J[s, s'] = sum_a weights[a, s] P(s' | s, a).
struct SparseJob {
  Batch batch;
  bool is_double;
  bool transposed;

  Operand pair;         // [transitions], as in `Job`.
  Operand target;       // [transitions]
  Operand probability;  // [transitions]
  Operand position;     // [S]: each state's place in the order of elimination.
  Operand weights;      // [A, S]
  Operand drift;
  Operand b;  // [S]
  Operand x;  // [S]
};

// The system matrix x = b.
struct DenseJob {
  Batch batch;
  bool is_double;
  bool transposed;

  Operand matrix;  // [N, N]
  Operand b;       // [N]
  Operand x;       // [N]
};

// The system (I - M) x = b with G right-hand sides, where M[s, s'] is the sum of the weights of the
// moves from s to s'. The weights must not be negative.
struct ColumnsJob {
  Batch batch;
  bool is_double;
  bool transposed;

  Operand source;    // [moves]
  Operand target;    // [moves]
  Operand position;  // [S]: each state's place in the order of elimination.
  Operand weights;   // [moves]
  Operand b;         // [S * G], with each state's G entries side by side.
  Operand x;         // [S * G]
};

// Fills the job's `x`. It is not finite if the system is singular.
void run(const SparseJob& job);
void run(const DenseJob& job);
void run(const ColumnsJob& job);

}  // namespace irlnx
