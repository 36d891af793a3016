// The matrix product that every kernel is made of.
#pragma once

#include "threads.h"
#include "vectors.h"

namespace rw {

// Where the rows or the columns of a matrix lie: evenly apart, or as a table says.
struct Axis {
  Index count, step;
  const Index* table = nullptr;

  Index operator[](Index index) const { return table ? table[index] : index * step; }
};

// Its element (i, j) is data[rows[i] + columns[j]]. With tables, that is a convolution's patches.
struct Matrix {
  const float* data;
  Axis rows, columns;
  bool is_packed = false;

  Matrix transposed() const { return {data, columns, rows}; }
};

inline Matrix row_major(const float* data, Index rows, Index columns) {
  return {data, {rows, columns}, {columns, 1}};
}

// A right-hand factor, laid out once for many products.
class Packed {
 public:
  explicit Packed(const Matrix& matrix);
  operator const Matrix&() const { return matrix_; }

 private:
  Floats panels_;
  Matrix matrix_;
};

enum Activation { IDENTITY, RELU, TANH };

// What becomes of a product: data = activation(product + addend), in rows of the product's width.
struct Result {
  float* data;
  const float* addend = nullptr;
  Index addend_step = 0;  // between its rows; 0 for a bias
  Activation activation = IDENTITY;
  const float* activated = nullptr;  // if given, multiply by the slope at these outputs instead
};

// `right` has no tables, and one of its steps is 1. Each sum has one order, which depends on
// neither the count of rows nor that of threads.
void multiply(const Matrix& left, const Matrix& right, const Result& result);

// result[j] += Σᵢ rows[i][j]
void add_rows(const float* rows, Index count, Index width, float* result);

// The gradient before an activation, from that after it and the activation's outputs.
void through_slope(Activation, const float* activated, const float* after, float* before, Index count);

}  // namespace rw
