// thinops._C: the extension module.
#include "binding/binding.h"

#include "core/threads.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "thinops._C", .m_size = -1};

PyMODINIT_FUNC PyInit__C(void) {
  PyMethodDef *const tables[] = {settings_methods, attention_methods, nsa_methods,
                                 layout_methods,   matmul_methods,    blocksparse_methods,
                                 conv_methods,     loss_methods};
  const Status status = tensors_init();
  if (status != OK) return raise_status(status);
  threads_init();
  PyObject *module = PyModule_Create(&definition);
  for (int i = 0; module && i < COUNT_OF(tables); i++) {
    if (PyModule_AddFunctions(module, tables[i]) != 0) Py_CLEAR(module);
  }
  return module;
}
