// torch tensors, read through DLPack's C exchange table.
#include "binding/binding.h"

static const DlpackExchange *exchange;
static PyObject *tensor_class, *new_empty_name, *is_neg_name, *bytes_keywords;

Status tensors_init(void) {
  PyObject *torch = PyImport_ImportModule("torch");
  if (!torch) return ALREADY_RAISED;
  tensor_class = PyObject_GetAttrString(torch, "Tensor");
  bytes_keywords = Py_BuildValue("{sN}", "dtype", PyObject_GetAttrString(torch, "uint8"));
  new_empty_name = PyUnicode_InternFromString("new_empty");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  Py_DECREF(torch);
  if (!tensor_class || !bytes_keywords || !new_empty_name || !is_neg_name) return ALREADY_RAISED;

  PyObject *capsule = PyObject_GetAttrString(tensor_class, "__dlpack_c_exchange_api__");
  exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  PyErr_Clear();
  while (exchange && exchange->major != DLPACK_ABI_MAJOR) exchange = exchange->previous;
  if (exchange && exchange->borrow) return OK;
  PyErr_SetString(PyExc_ImportError,
                  "thinops needs torch 2.10 or newer, with version 1 of DLPack's exchange table");
  return ALREADY_RAISED;
}

static Dtype dtype_of(const DlpackTensor *view) {
  static const struct {
    uint8_t code, bits;
    Dtype dtype;
  } known[] = {{DLPACK_FLOAT, 16, F16}, {DLPACK_BFLOAT, 16, BF16}, {DLPACK_FLOAT, 32, F32},
               {DLPACK_INT, 32, I32},   {DLPACK_INT, 64, I64},     {DLPACK_BOOL, 8, BOOL},
               {DLPACK_UINT, 8, U8}};
  for (int i = 0; i < COUNT_OF(known); i++) {
    if (view->code == known[i].code && view->bits == known[i].bits) return known[i].dtype;
  }
  return OTHER_DTYPE;
}

static Status refuse_dtype(PyObject *object, const char *name) {
  PyObject *dtype = PyObject_GetAttrString(object, "dtype");
  if (!dtype) return ALREADY_RAISED;
  PyErr_Format(PyExc_TypeError,
               "%s has dtype %S; thinops takes float16, bfloat16 or float32 values and int32 or "
               "int64 indices",
               name, dtype);
  Py_DECREF(dtype);
  return ALREADY_RAISED;
}

// The table drops torch's lazy negation. The Python layer resolves it when it sees this error.
static Status refuse_lazy_negation(PyObject *object, const char *name) {
  PyObject *negated = PyObject_CallMethodObjArgs(object, is_neg_name, NULL);
  if (!negated) return ALREADY_RAISED;
  const bool lazy = negated == Py_True;
  Py_DECREF(negated);
  REQUIRE(!lazy, "%s is a lazily negated view; pass %s.resolve_neg()", name, name);
  return OK;
}

Status borrow_tensor(PyObject *object, const char *name, Tensor *tensor, Device *device) {
  if (!PyObject_TypeCheck(object, (PyTypeObject *)tensor_class)) {
    PyErr_Format(PyExc_TypeError, "%s must be a tensor, got %R", name, Py_TYPE(object));
    return ALREADY_RAISED;
  }
  DlpackTensor view;
  if (exchange->borrow(object, &view) != 0) {
    PyErr_Clear();
    return fail(BAD_TYPE,
                "%s must be a dense CPU or CUDA tensor, got a sparse, nested, "
                "quantised or meta one",
                name);
  }
  *device = (Device){view.device_type == DLPACK_PINNED ? DLPACK_CPU : view.device_type, 0};
  if (device->type == DLPACK_CUDA) device->id = view.device_id;
  REQUIRE(device->type == DLPACK_CPU || device->type == DLPACK_CUDA,
          "%s must be on the CPU or a CUDA device, got DLPack device type %d", name, device->type);
  REQUIRE(view.ndim <= MAX_DIMS, "%s must have at most %d dimensions, got %d", name, MAX_DIMS,
          view.ndim);

  *tensor = (Tensor){.name = name, .dtype = dtype_of(&view), .ndim = view.ndim};
  if (tensor->dtype == OTHER_DTYPE) return refuse_dtype(object, name);
  for (int d = 0; d < view.ndim; d++) {
    tensor->shape[d] = view.shape[d];
    tensor->stride[d] = view.shape[d] == 1 ? d == view.ndim - 1 : view.strides[d];
  }
  if (element_count(tensor) == 0) return OK;
  if (!view.data) {
    return fail(BAD_TYPE, "%s must own memory, got a fake, wrapper or freed tensor", name);
  }
  tensor->data = (char *)view.data + view.byte_offset;
  REQUIRE((uintptr_t)tensor->data % dtype_size(tensor->dtype) == 0,
          "%s must be aligned to its element size", name);
  return refuse_lazy_negation(object, name);
}

Status current_stream(Device device, void **stream) {
  return exchange->current_stream(device.type, device.id, stream) == 0 ? OK : ALREADY_RAISED;
}

PyObject *new_bytes(PyObject *model, int64_t count) {
  PyObject *method = PyObject_GetAttr(model, new_empty_name);
  PyObject *size = method ? Py_BuildValue("(L)", (long long)count) : NULL;
  PyObject *bytes = size ? PyObject_Call(method, size, bytes_keywords) : NULL;
  Py_XDECREF(size);
  Py_XDECREF(method);
  return bytes;
}
