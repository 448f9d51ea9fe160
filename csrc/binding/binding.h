// What the files of the extension module share. No other folder sees Python.h.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core/call.h"
#include "core/dlpack.h"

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
  bool check_values;
  int most_multiprocessors;  // or 0; with few, small tests give each block of threads many tiles
} Settings;

extern Settings settings;

// invoke.c: an entry point lists the members of its parameter struct in the order of the Python
// arguments. Tensor, int64_t, double and bool members are told apart by their C type.
typedef enum { FIELD_TENSOR, FIELD_INT, FIELD_FLOAT, FIELD_BOOL } FieldKind;

typedef struct {
  const char *name;
  size_t offset;
  FieldKind kind;
  bool optional;
} Field;

// clang-format off
#define FIELD_KIND(member) \
  _Generic(member, Tensor: FIELD_TENSOR, int64_t: FIELD_INT, double: FIELD_FLOAT, bool: FIELD_BOOL)
// clang-format on
#define NAMED_FIELD(Params, member, name, optional) \
  { name, offsetof(Params, member), FIELD_KIND(((Params *)0)->member), optional }
#define FIELD(Params, member) NAMED_FIELD(Params, member, #member, false)
#define OPTIONAL(Params, member) NAMED_FIELD(Params, member, #member, true)  // a tensor or None

typedef Status (*Operation)(void *params, const Call *call);

// Fills `params`, selects the tensors' device and runs `operation` without the GIL.
PyObject *invoke(Operation operation, void *params, const Field *fields, int field_count,
                 PyObject *const *args, Py_ssize_t arg_count);

// Defines the Python function for `Status function(Params *, const Call *)`.
#define ENTRY_POINT(function, Params, ...)                                                        \
  static Status run_##function(void *params, const Call *call) { return function(params, call); } \
  static PyObject *py_##function(PyObject *module, PyObject *const *args, Py_ssize_t count) {     \
    static const Field fields[] = {__VA_ARGS__};                                                  \
    Params params = {0};                                                                          \
    (void)module;                                                                                 \
    return invoke(run_##function, &params, fields, COUNT_OF(fields), args, count);                \
  }

#define METHOD(function) \
  { #function, (PyCFunction)(void (*)(void))py_##function, METH_FASTCALL, NULL }

// Each file's functions, ending with a zeroed entry.
extern PyMethodDef settings_methods[], attention_methods[], nsa_methods[], layout_methods[],
    matmul_methods[], blocksparse_methods[], conv_methods[], loss_methods[];
