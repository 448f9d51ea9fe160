// The process-wide switches, and what this build contains.
#include "binding/binding.h"

#include <string.h>

#include "core/launch_log.h"
#include "core/specialists.h"
#include "cuda/device.h"

#ifndef THINOPS_ARCHITECTURES
#define THINOPS_ARCHITECTURES ""
#define THINOPS_TOOLKIT ""
#endif

Settings settings = {.highest_path = PATH_SM90};

static const char *const path_names[] = {"cpu", "sm80", "sm90"};

// configure(path: str | None, check_values: bool)
static PyObject *configure(PyObject *module, PyObject *args) {
  const char *name;
  int check_values;
  (void)module;
  if (!PyArg_ParseTuple(args, "zp", &name, &check_values)) return NULL;
  const bool portable = name && strcmp(name, path_names[PATH_SM80]) == 0;
  if (name && !portable && strcmp(name, path_names[PATH_SM90]) != 0) {
    return PyErr_Format(PyExc_ValueError, "THINOPS_PATH must be sm80 or sm90, got '%s'", name);
  }
  settings.highest_path = portable ? PATH_SM80 : PATH_SM90;
  settings.check_values = check_values;
#ifdef THINOPS_EMULATOR
  settings.emulate = name != NULL;
#endif
  Py_RETURN_NONE;
}

// limit_multiprocessors(count: int), where 0 is no limit
static PyObject *limit_multiprocessors(PyObject *module, PyObject *args) {
  (void)module;
  if (!PyArg_ParseTuple(args, "i", &settings.most_multiprocessors)) return NULL;
  Py_RETURN_NONE;
}

// limit_shared_memory(bytes: int), where 0 is no limit
static PyObject *limit_shared_memory(PyObject *module, PyObject *args) {
  (void)module;
  if (!PyArg_ParseTuple(args, "i", &settings.most_shared_bytes)) return NULL;
  Py_RETURN_NONE;
}

#ifdef THINOPS_EMULATOR
// emulate_device(number: int)
static PyObject *emulate_device(PyObject *module, PyObject *args) {
  (void)module;
  if (!PyArg_ParseTuple(args, "i", &settings.emulated_device)) return NULL;
  Py_RETURN_NONE;
}
#endif

// force_specialist(name: str, on: bool | None)
static PyObject *force_specialist(PyObject *module, PyObject *args) {
  const char *name;
  PyObject *on;
  (void)module;
  if (!PyArg_ParseTuple(args, "sO", &name, &on)) return NULL;
  const Usage usage = on == Py_True ? ALWAYS : on == Py_False ? NEVER : WHERE_FASTER;
  const Status status = set_specialist_usage(name, usage);
  if (status != OK) return raise_status(status);
  Py_RETURN_NONE;
}

// specialist_uses(name: str) -> how many calls it has served
static PyObject *specialist_uses(PyObject *module, PyObject *args) {
  const char *name;
  (void)module;
  if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
  int64_t uses;
  const Status status = count_specialist_uses(name, &uses);
  return status == OK ? PyLong_FromLongLong(uses) : raise_status(status);
}

// log_launches(on: bool), which also empties the log
static PyObject *log_launches(PyObject *module, PyObject *on) {
  (void)module;
  reset_launch_log(on == Py_True);
  Py_RETURN_NONE;
}

// logged_launches() -> [(file, signature, threads, dynamic shared bytes), ...]
static PyObject *logged_launches(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  const Launch *launches;
  int64_t count;
  const Status status = read_launch_log(&launches, &count);
  if (status != OK) return raise_status(status);
  PyObject *list = PyList_New(count);
  for (int64_t i = 0; list && i < count; i++) {
    const Launch *at = &launches[i];
    PyObject *item =
        Py_BuildValue("ssii", at->file, at->signature, at->grid.threads, at->grid.shared_bytes);
    if (!item || PyList_SetItem(list, i, item) != 0) Py_CLEAR(list);
  }
  return list;
}

// build_info() -> (architectures, CUDA toolkit version), both empty without CUDA
static PyObject *build_info(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  return Py_BuildValue("ss", THINOPS_ARCHITECTURES, THINOPS_TOOLKIT);
}

// cuda_path(device: int) -> the path that tensors on that device take
static PyObject *cuda_path(PyObject *module, PyObject *args) {
  int device;
  (void)module;
  if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
  Call call = {0};
  const Status status = ON_CUDA(cuda_describe(device, &call));
  if (status != OK) return raise_status(status);
  return PyUnicode_FromString(path_names[min64(call.path, settings.highest_path)]);
}

PyMethodDef settings_methods[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"limit_multiprocessors", limit_multiprocessors, METH_VARARGS, NULL},
    {"limit_shared_memory", limit_shared_memory, METH_VARARGS, NULL},
#ifdef THINOPS_EMULATOR
    {"emulate_device", emulate_device, METH_VARARGS, NULL},
#endif
    {"force_specialist", force_specialist, METH_VARARGS, NULL},
    {"specialist_uses", specialist_uses, METH_VARARGS, NULL},
    {"log_launches", log_launches, METH_O, NULL},
    {"logged_launches", logged_launches, METH_NOARGS, NULL},
    {"build_info", build_info, METH_NOARGS, NULL},
    {"cuda_path", cuda_path, METH_VARARGS, NULL},
    {0}};
