// The one route from Python arguments to an operation.
#include "binding/binding.h"

#include <stdio.h>

#include "cuda/device.h"

typedef struct {
  Call call;  // first, so that allocate() can get from it to the rest
  PyObject *first_tensor;
  const char *first_name;
  Device device;
  PyObject *scratch;  // a list of the tensors that allocate() made
  PyThreadState *thread;
} Invocation;

PyObject *raise_status(Status status) {
  PyObject *const types[] = {[BAD_TYPE] = PyExc_TypeError,
                             [BAD_VALUE] = PyExc_ValueError,
                             [NOT_BUILT] = PyExc_NotImplementedError,
                             [NO_MEMORY] = PyExc_MemoryError,
                             [RUNTIME_FAILURE] = PyExc_RuntimeError};
  if (status != ALREADY_RAISED) PyErr_SetString(types[status], last_failure());
  return NULL;
}

static Status allocate(const Call *call, int64_t bytes, void **data) {
  Invocation *invocation = (Invocation *)call;
  PyEval_RestoreThread(invocation->thread);
  if (!invocation->scratch) invocation->scratch = PyList_New(0);
  PyObject *buffer = invocation->scratch ? new_bytes(invocation->first_tensor, bytes) : NULL;
  Status status = ALREADY_RAISED;
  Tensor tensor = {0};
  if (buffer && PyList_Append(invocation->scratch, buffer) == 0) {
    Device device;
    status = borrow_tensor(buffer, "scratch", &tensor, &device);
  }
  *data = tensor.data;
  Py_XDECREF(buffer);
  invocation->thread = PyEval_SaveThread();
  return status;
}

typedef struct {
  char text[24];
} DeviceName;

static DeviceName device_name(Device device) {
  DeviceName name = {"cpu"};
  if (device.type == DLPACK_CUDA) (void)snprintf(name.text, sizeof name.text, "cuda:%d", device.id);
  return name;
}

static Status read_tensor(Invocation *invocation, const Field *field, PyObject *arg, Tensor *out) {
  out->name = field->label;
  if (field->optional && (!arg || arg == Py_None)) return OK;
  Device device;
  TRY(borrow_tensor(arg, field->label, out, &device));
  if (!invocation->first_tensor) {
    invocation->first_tensor = arg;
    invocation->first_name = field->label;
    invocation->device = device;
  }
  REQUIRE(device.type == invocation->device.type && device.id == invocation->device.id,
          "%s must be on the device of %s (%s), got %s", field->label, invocation->first_name,
          device_name(invocation->device).text, device_name(device).text);
  return OK;
}

static Status read_field(Invocation *invocation, const Field *field, PyObject *arg, void *out) {
  if (field->kind == FIELD_TENSOR) return read_tensor(invocation, field, arg, out);
  if (field->kind == FIELD_INT) *(int64_t *)out = PyLong_AsLongLong(arg);
  if (field->kind == FIELD_FLOAT) *(double *)out = PyFloat_AsDouble(arg);
  if (field->kind == FIELD_BOOL) *(bool *)out = PyObject_IsTrue(arg) > 0;
  if (!PyErr_Occurred()) return OK;
  const char *const needed[] = {
      [FIELD_INT] = "a 64-bit integer", [FIELD_FLOAT] = "a number", [FIELD_BOOL] = "a bool"};
  PyErr_Clear();
  PyErr_Format(PyExc_TypeError, "%s must be %s, got %R", field->label, needed[field->kind], arg);
  return ALREADY_RAISED;
}

static Status run(Invocation *invocation, const EntryPoint *entry, void *params) {
  invocation->thread = PyEval_SaveThread();
  const Status status = entry->run(params, &invocation->call);
  PyEval_RestoreThread(invocation->thread);
  return status;
}

static Status run_on_cuda(Invocation *invocation, const EntryPoint *entry, void *params) {
#ifdef THINOPS_CUDA
  Call *call = &invocation->call;
  void *previous;
  TRY(cuda_enter(settings.emulate ? settings.emulated_device : invocation->device.id, call,
                 &previous));
  if (settings.highest_path == PATH_SM80) call->path = PATH_SM80, call->features = 0;
  if (settings.most_multiprocessors > 0)
    call->multiprocessors = (int)min64(call->multiprocessors, settings.most_multiprocessors);
  if (settings.most_shared_bytes > 0)
    call->hidden_bytes = (int)max64(call->shared_bytes - settings.most_shared_bytes, 0);
  call->shared_bytes -= call->hidden_bytes;
  Status status = settings.emulate ? OK : current_stream(invocation->device, &call->stream);
  if (status == OK) status = run(invocation, entry, params);
  cuda_leave(previous);
  return status;
#else
  (void)entry, (void)params;
  return fail(RUNTIME_FAILURE,
              "%s is a CUDA tensor, but thinops was built without nvcc. Install the CUDA toolkit, "
              "put nvcc on PATH or set CUDA_HOME, and reinstall thinops with "
              "`pip install --force-reinstall --no-deps --no-cache-dir`",
              invocation->first_name);
#endif
}

PyObject *invoke(const EntryPoint *entry, void *params, PyObject *const *args, Py_ssize_t groups,
                 PyObject *keywords) {
  Invocation invocation = {.call = {.check_values = settings.check_values, .allocate = allocate}};
  PyObject *values[MAX_FIELDS] = {0};
  Status status = match_arguments(entry, args, groups, keywords, values);
  for (int i = 0; i < entry->field_count && status == OK; i++) {
    const Field *field = &entry->fields[i];
    status = read_field(&invocation, field, values[i], (char *)params + field->offset);
  }
  if (status == OK) {
    const bool on_cuda = invocation.device.type == DLPACK_CUDA || settings.emulate;
    status = (on_cuda ? run_on_cuda : run)(&invocation, entry, params);
  }
  Py_XDECREF(invocation.scratch);
  return status == OK ? Py_NewRef(Py_None) : raise_status(status);
}
