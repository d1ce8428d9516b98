// The library's entry points: handlers for XLA's foreign function interface, and what Python needs
// in order to choose a build and set it up.

#include <cstring>
#include <exception>
#include <initializer_list>
#include <new>

#include "job.h"
#include "linear.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

#define IRLNX_EXPORT extern "C" __attribute__((visibility("default")))

namespace irlnx {
namespace {

namespace ffi = xla::ffi;

constexpr const char* kOtherVersion = "The compiled kernel is from another version of irlnx.";

// Describes a buffer whose first `rank` axes are for the batch.
Operand operand_of(const ffi::AnyBuffer& buffer, int rank) {
  const auto shape = buffer.dimensions();
  size_t size = 1;
  for (size_t axis = rank; axis < shape.size(); axis++) size *= shape[axis];
  return {buffer.untyped_data(), shape.begin(), size};
}

using Fields = std::initializer_list<Operand*>;

// Points a job's fields at the call's arrays, and runs it. The last result must have one axis
// besides the batch's. An exception becomes an error that JAX raises.
template <class AnyJob>
ffi::Error fill_and_run(AnyJob& job, Fields inputs, Fields outputs,
                        const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results) {
  if (arguments.size() != inputs.size() || results.size() != outputs.size()) {
    return ffi::Error::InvalidArgument(kOtherVersion);
  }
  const ffi::AnyBuffer last = **results.get<ffi::AnyBuffer>(outputs.size() - 1);
  job.batch = {int(last.dimensions().size()) - 1, last.dimensions().begin()};
  job.is_double = last.element_type() == ffi::DataType::F64;
  for (size_t i = 0; i < inputs.size(); i++) {
    const ffi::AnyBuffer input = *arguments.get<ffi::AnyBuffer>(i);
    const ffi::DataType type = input.element_type();
    if (type != last.element_type() && type != ffi::DataType::S32 && type != ffi::DataType::PRED) {
      return ffi::Error::InvalidArgument("Floats must have one precision, and integers 32 bits.");
    }
    *inputs.begin()[i] = operand_of(input, job.batch.rank);
  }
  for (size_t i = 0; i < outputs.size(); i++) {
    *outputs.begin()[i] = operand_of(**results.get<ffi::AnyBuffer>(i), job.batch.rank);
  }
  try {
    run(job);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted,
            "irlnx's compiled kernel ran out of memory. Solve fewer rewards or steps in one call."};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

ffi::Error induct(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Span<const int32_t> settings, int32_t query, bool has_tangents) {
  if (settings.size() * sizeof(int32_t) != sizeof(Settings)) {
    return ffi::Error::InvalidArgument(kOtherVersion);
  }
  Job job{};
  std::memcpy(&job.settings, settings.begin(), sizeof(Settings));
  job.query = static_cast<Query>(query);
  job.has_tangents = has_tangents;
  return fill_and_run(job,
                      {&job.pair, &job.target, &job.probability, &job.allowed, &job.terminal,
                       &job.reward.value, &job.parameters.value, &job.weights.value,
                       &job.reward.tangent, &job.parameters.tangent, &job.weights.tangent},
                      {&job.q, &job.log_likelihood, &job.reward_gradient, &job.parameter_gradient},
                      arguments, results);
}

ffi::Error solve_sparse(ffi::RemainingArgs arguments, ffi::RemainingRets results, bool transposed) {
  SparseJob job{};
  job.transposed = transposed;
  return fill_and_run(
      job,
      {&job.pair, &job.target, &job.probability, &job.position, &job.weights, &job.drift, &job.b},
      {&job.x}, arguments, results);
}

ffi::Error solve_dense(ffi::RemainingArgs arguments, ffi::RemainingRets results, bool transposed) {
  DenseJob job{};
  job.transposed = transposed;
  return fill_and_run(job, {&job.matrix, &job.b}, {&job.x}, arguments, results);
}

ffi::Error solve_columns(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                         bool transposed) {
  ColumnsJob job{};
  job.transposed = transposed;
  return fill_and_run(job, {&job.source, &job.target, &job.position, &job.weights, &job.b},
                      {&job.x}, arguments, results);
}

auto with_arrays() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets(); }

}  // namespace
}  // namespace irlnx

IRLNX_EXPORT XLA_FFI_Error* irlnx_induct(XLA_FFI_CallFrame* frame) {
  static const auto* const handler = irlnx::with_arrays()
                                         .Attr<xla::ffi::Span<const int32_t>>("settings")
                                         .Attr<int32_t>("query")
                                         .Attr<bool>("has_tangents")
                                         .To(irlnx::induct)
                                         .release();
  return handler->Call(frame);
}

IRLNX_EXPORT XLA_FFI_Error* irlnx_solve_sparse(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      irlnx::with_arrays().Attr<bool>("transposed").To(irlnx::solve_sparse).release();
  return handler->Call(frame);
}

IRLNX_EXPORT XLA_FFI_Error* irlnx_solve_dense(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      irlnx::with_arrays().Attr<bool>("transposed").To(irlnx::solve_dense).release();
  return handler->Call(frame);
}

IRLNX_EXPORT XLA_FFI_Error* irlnx_solve_columns(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      irlnx::with_arrays().Attr<bool>("transposed").To(irlnx::solve_columns).release();
  return handler->Call(frame);
}

// Sets how many threads all calls together may use. No call may be running.
IRLNX_EXPORT void irlnx_set_threads(int count) { irlnx::idle_cores = count; }

// Returns the name of the fastest build that this processor can run.
IRLNX_EXPORT const char* irlnx_fastest_build() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return "avx512";
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
  return "portable";
}
