// What the files of the extension module share. No other folder sees Python.h.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core/call.h"
#include "core/dlpack.h"

// Python 3.12's own macro takes no reference, which older interpreters need.
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

// Raises the exception for a failed status and returns NULL.
PyObject *raise_status(Status status);

// tensor.c
typedef struct {
  int32_t type, id;
} Device;

Status tensors_init(void);
Status borrow_tensor(PyObject *object, const char *name, Tensor *tensor, Device *device);
Status current_stream(Device device, void **stream);
// A new uint8 tensor on the device of `model`, or NULL with an exception set.
PyObject *new_bytes(PyObject *model, int64_t count);

// settings.c
typedef struct {
  Path highest_path;
  bool emulate;  // emulator builds only: CPU tensors take highest_path
  int emulated_device;
  bool check_values;
  int most_multiprocessors;  // or 0; with few, small tests give each block of threads many tiles
  int most_shared_bytes;     // or 0; so that one GPU can run the kernels that suit a smaller one
} Settings;

extern Settings settings;

// invoke.c: an entry point lists the members of its parameter struct, and Python passes them by
// name: as keywords, or as the fields of named tuples, which are cheaper to hand on than `**`.
// Tensor, int64_t, double and bool members are told apart by their C type.
typedef enum { FIELD_TENSOR, FIELD_INT, FIELD_FLOAT, FIELD_BOOL } FieldKind;

typedef struct {
  const char *name;
  const char *label;  // what errors about its value call it
  size_t offset;
  FieldKind kind;
  bool optional;  // a tensor that may be None or left out
  PyObject *key;  // the interned name, from the first call on
} Field;

#define MAX_FIELDS 48

// clang-format off
#define FIELD_KIND(member) \
  _Generic(member, Tensor: FIELD_TENSOR, int64_t: FIELD_INT, double: FIELD_FLOAT, bool: FIELD_BOOL)
// clang-format on
#define ANY_FIELD(Params, member, name, label, optional) \
  { name, label, offsetof(Params, member), FIELD_KIND(((Params *)0)->member), optional }
#define FIELD(Params, member) ANY_FIELD(Params, member, #member, #member, false)
#define OPTIONAL(Params, member) ANY_FIELD(Params, member, #member, #member, true)
// Passed as `name`, and called that in errors.
#define NAMED_FIELD(Params, member, name, optional) ANY_FIELD(Params, member, name, name, optional)
// Passed under the member's name, while errors speak of the public function's argument.
#define LABELLED(Params, member, label, optional) \
  ANY_FIELD(Params, member, #member, label, optional)

// The LayoutSizes of a block-sparse operation.
#define LAYOUT_SIZES(Params)                                       \
  NAMED_FIELD(Params, layout.heads, "heads", false),               \
      NAMED_FIELD(Params, layout.rows, "block_rows", false),       \
      NAMED_FIELD(Params, layout.columns, "block_columns", false), \
      NAMED_FIELD(Params, layout.block, "block", false),           \
      NAMED_FIELD(Params, layout.nnz, "nnz", false)

typedef struct {
  const char *name;
  Status (*run)(void *params, const Call *call);
  Field *fields;
  int field_count;
} EntryPoint;

// Fills `params`, selects the tensors' device and runs the operation without the GIL.
PyObject *invoke(const EntryPoint *entry, void *params, PyObject *const *args, Py_ssize_t groups,
                 PyObject *keywords);

// arguments.c: sets values[i] to the borrowed argument for field i, or leaves it NULL.
Status match_arguments(const EntryPoint *entry, PyObject *const *args, Py_ssize_t groups,
                       PyObject *keywords, PyObject **values);

static inline PyObject *bool_unless_failed(PyObject *none, bool answer) {
  Py_XDECREF(none);
  return none ? PyBool_FromLong(answer) : NULL;
}

// Defines the Python function for `Status function(Params *, const Call *)`.
#define ENTRY_POINT(function, Params, ...) PYTHON_FUNCTION(function, Params, result, __VA_ARGS__)
// The same for a function that returns the bool member `answer`.
#define QUESTION(function, Params, answer, ...) \
  PYTHON_FUNCTION(function, Params, bool_unless_failed(result, params.answer), __VA_ARGS__)
#define PYTHON_FUNCTION(function, Params, returned, ...)                                          \
  static Status run_##function(void *params, const Call *call) { return function(params, call); } \
  static PyObject *py_##function(PyObject *module, PyObject *const *args, Py_ssize_t groups,      \
                                 PyObject *keywords) {                                            \
    static Field fields[] = {__VA_ARGS__};                                                        \
    _Static_assert(COUNT_OF(fields) <= MAX_FIELDS, "raise MAX_FIELDS");                           \
    static const EntryPoint entry = {#function, run_##function, fields, COUNT_OF(fields)};        \
    Params params = {0};                                                                          \
    (void)module;                                                                                 \
    PyObject *result = invoke(&entry, &params, args, groups, keywords);                           \
    return returned;                                                                              \
  }

#define METHOD(function) \
  { #function, (PyCFunction)(void (*)(void))py_##function, METH_FASTCALL | METH_KEYWORDS, NULL }

// Each file's functions, ending with a zeroed entry.
extern PyMethodDef settings_methods[], attention_methods[], nsa_methods[], layout_methods[],
    matmul_methods[], blocksparse_methods[], conv_methods[], loss_methods[];
