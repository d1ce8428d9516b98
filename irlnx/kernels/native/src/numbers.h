// The two kinds of number on which every recursion is a template: `Lanes`, and `Dual`.
//
// A dual number carries a tangent beside its value. A step run on dual numbers gives a directional
// derivative of Q, and its adjoint run on them gives a Hessian-vector product.

#pragma once

#include "lanes.h"

namespace irlnx {

template <class Scalar>
struct Dual {
  using Real = Scalar;

  Lanes<Real> value;
  Lanes<Real> tangent;

  Dual() = default;
  IRLNX_INLINE Dual(const Lanes<Real>& x, const Lanes<Real>& dx) : value(x), tangent(dx) {}
  IRLNX_INLINE explicit Dual(const Lanes<Real>& x) : value(x), tangent(0) {}
  IRLNX_INLINE explicit Dual(Real x) : value(x), tangent(0) {}
};

// How many `Lanes` make one number.
template <class Number>
constexpr int kPlanes = sizeof(Number) / kLanesBytes;

// Builds a number from a value and a tangent. A plain number drops the tangent.
template <class Number, class Real>
IRLNX_INLINE Number make_number(const Lanes<Real>& value, const Lanes<Real>& tangent) {
  if constexpr (kPlanes<Number> == 1) {
    return value;
  } else {
    return Number(value, tangent);
  }
}

// Returns a number's value without any tangent, as `jax.lax.stop_gradient` does.
template <class Real>
IRLNX_INLINE const Lanes<Real>& primal(const Lanes<Real>& x) {
  return x;
}

template <class Real>
IRLNX_INLINE const Lanes<Real>& primal(const Dual<Real>& x) {
  return x.value;
}

// Returns the part of a number that the caller receives: the tangent, if there is one.
template <class Real>
IRLNX_INLINE const Lanes<Real>& answer(const Lanes<Real>& x) {
  return x;
}

template <class Real>
IRLNX_INLINE const Lanes<Real>& answer(const Dual<Real>& x) {
  return x.tangent;
}

template <class Real>
IRLNX_INLINE Dual<Real> operator+(const Dual<Real>& a, const Dual<Real>& b) {
  return {a.value + b.value, a.tangent + b.tangent};
}

template <class Real>
IRLNX_INLINE Dual<Real> operator-(const Dual<Real>& a, const Dual<Real>& b) {
  return {a.value - b.value, a.tangent - b.tangent};
}

template <class Real>
IRLNX_INLINE Dual<Real> operator*(const Dual<Real>& a, const Dual<Real>& b) {
  return {a.value * b.value, a.tangent * b.value + a.value * b.tangent};
}

template <class Real>
IRLNX_INLINE Dual<Real> operator*(const Lanes<Real>& constant, const Dual<Real>& x) {
  return {constant * x.value, constant * x.tangent};
}

template <class Real>
IRLNX_INLINE Dual<Real> operator/(const Dual<Real>& a, const Dual<Real>& b) {
  const Lanes<Real> ratio = a.value / b.value;
  return {ratio, (a.tangent - ratio * b.tangent) / b.value};
}

template <class Number, class = typename Number::Real>
IRLNX_INLINE void operator+=(Number& a, const Number& b) {
  a = a + b;
}

template <class Number, class = typename Number::Real>
IRLNX_INLINE void operator-=(Number& a, const Number& b) {
  a = a - b;
}

// Raises the value to `floor` and leaves the tangent as it is, as `softmax._floored` does.
template <class Real>
IRLNX_INLINE Dual<Real> at_least(const Dual<Real>& x, const Lanes<Real>& floor) {
  return {at_least(x.value, floor), x.tangent};
}

template <class Real>
IRLNX_INLINE Dual<Real> select(const Mask<Real>& mask, const Dual<Real>& yes,
                               const Dual<Real>& no) {
  return {select(mask, yes.value, no.value), select(mask, yes.tangent, no.tangent)};
}

template <class Real, int N>
IRLNX_INLINE void exp_each(Dual<Real> (&x)[N]) {
  Lanes<Real> values[N];
  for (int j = 0; j < N; j++) values[j] = x[j].value;
  exp_each(values);
  for (int j = 0; j < N; j++) x[j] = {values[j], values[j] * x[j].tangent};
}

template <class Number, class = typename Number::Real>
IRLNX_INLINE Number exp(const Number& x) {
  Number one[] = {x};
  exp_each(one);
  return one[0];
}

template <class Real>
IRLNX_INLINE Dual<Real> log(const Dual<Real>& x) {
  return {log(x.value), x.tangent / x.value};
}

template <class Real>
IRLNX_INLINE Dual<Real> sqrt(const Dual<Real>& x) {
  const Lanes<Real> value = sqrt(x.value);
  return {value, x.tangent / (value + value)};
}

}  // namespace irlnx
