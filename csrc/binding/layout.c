// Plans, from a NumPy pattern to NumPy tables.
#include "binding/binding.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

#include "blocksparse/plan.h"

static Status read_pattern(PyObject *object, long long block, Pattern *pattern) {
  if (PyArray_ImportNumPyAPI() < 0) return ALREADY_RAISED;
  PyArrayObject *array = (PyArrayObject *)object;
  if (!PyArray_Check(object) || PyArray_TYPE(array) != NPY_BOOL || PyArray_NDIM(array) != 3 ||
      !PyArray_IS_C_CONTIGUOUS(array)) {
    return fail(BAD_TYPE, "pattern must be a contiguous bool array of shape [H, R, C]");
  }
  const npy_intp *shape = PyArray_DIMS(array);
  *pattern = (Pattern){PyArray_DATA(array), shape[0], shape[1], shape[2], block};
  return OK;
}

// Appends an int32 array to the list `owner`.
static int32_t *new_table(void *owner, int64_t rows, int64_t fields) {
  const npy_intp shape[] = {rows, fields};
  PyObject *table = PyArray_SimpleNew(2, shape, NPY_INT32);
  const bool kept = table && PyList_Append(owner, table) == 0;
  int32_t *data = kept ? PyArray_DATA((PyArrayObject *)table) : NULL;
  Py_XDECREF(table);
  return data;
}

// plan_product(pattern, block, transposed) -> (tables, (gather_width, shortest, longest))
static PyObject *py_plan_product(PyObject *module, PyObject *args) {
  PyObject *array;
  long long block;
  int transposed;
  (void)module;
  if (!PyArg_ParseTuple(args, "OLp", &array, &block, &transposed)) return NULL;
  Pattern pattern;
  Outline o = {0};
  PyObject *tables = PyList_New(0);
  Status status = tables ? read_pattern(array, block, &pattern) : ALREADY_RAISED;
  if (status == OK) status = plan_product(&pattern, transposed, new_table, tables, &o);
  PyObject *plan = status == OK ? Py_BuildValue("O(LLL)", tables, (long long)o.gather_width,
                                                (long long)o.shortest, (long long)o.longest)
                                : raise_status(status);
  Py_XDECREF(tables);
  return plan;
}

// plan_rows(pattern, block) -> (tables, (longest,))
static PyObject *py_plan_rows(PyObject *module, PyObject *args) {
  PyObject *array;
  long long block;
  (void)module;
  if (!PyArg_ParseTuple(args, "OL", &array, &block)) return NULL;
  Pattern pattern;
  int64_t longest = 0;
  PyObject *tables = PyList_New(0);
  Status status = tables ? read_pattern(array, block, &pattern) : ALREADY_RAISED;
  if (status == OK) status = plan_rows(&pattern, new_table, tables, &longest);
  PyObject *plan =
      status == OK ? Py_BuildValue("O(L)", tables, (long long)longest) : raise_status(status);
  Py_XDECREF(tables);
  return plan;
}

PyMethodDef layout_methods[] = {{"plan_product", py_plan_product, METH_VARARGS, NULL},
                                {"plan_rows", py_plan_rows, METH_VARARGS, NULL},
                                {0}};
