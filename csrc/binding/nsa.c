#include "binding/binding.h"

PyMethodDef nsa_methods[] = {{0}};
