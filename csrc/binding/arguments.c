// Matches the names of a call's arguments to the fields of its entry point.
#include "binding/binding.h"

typedef struct {
  const EntryPoint *entry;
  PyObject **values;
  int next;  // the search starts here, because callers mostly keep the order of the fields
} Matching;

static int find_field(const Matching *m, PyObject *name) {
  const Field *fields = m->entry->fields;
  const int count = m->entry->field_count;
  for (int i = m->next; i < m->next + count; i++) {
    const int at = i < count ? i : i - count;
    if (fields[at].key == name) return at;
  }
  for (int i = 0; i < count && PyUnicode_Check(name); i++) {  // a name that was not interned
    if (PyUnicode_CompareWithASCIIString(name, fields[i].name) == 0) return i;
  }
  return -1;
}

static Status match(Matching *m, PyObject *name, PyObject *value) {
  const int at = find_field(m, name);
  if (at < 0 || m->values[at]) {
    PyErr_Format(PyExc_TypeError, "%s got %s %R", m->entry->name,
                 at < 0 ? "the unknown argument" : "two values for", name);
    return ALREADY_RAISED;
  }
  m->values[at] = value;
  m->next = at + 1;
  return OK;
}

static Status match_group(Matching *m, PyObject *group) {
  static PyObject *attribute;
  if (!attribute && !(attribute = PyUnicode_InternFromString("_fields"))) return ALREADY_RAISED;
  PyObject *names = PyTuple_Check(group) ? PyObject_GetAttr(group, attribute) : NULL;
  const Py_ssize_t count = names ? PyTuple_Size(names) : -1;
  Status status = OK;
  if (count < 0 || count != PyTuple_Size(group)) {
    PyErr_Clear();
    status = fail(BAD_TYPE, "%s takes keywords and named tuples only", m->entry->name);
  }
  for (Py_ssize_t i = 0; i < count && status == OK; i++)
    status = match(m, PyTuple_GetItem(names, i), PyTuple_GetItem(group, i));
  Py_XDECREF(names);
  return status;
}

Status match_arguments(const EntryPoint *entry, PyObject *const *args, Py_ssize_t groups,
                       PyObject *keywords, PyObject **values) {
  Field *fields = entry->fields;
  for (int i = 0; !fields[entry->field_count - 1].key; i++) {
    if (!(fields[i].key = PyUnicode_InternFromString(fields[i].name))) return ALREADY_RAISED;
  }
  Matching m = {entry, values, 0};
  for (Py_ssize_t i = 0; i < groups; i++) TRY(match_group(&m, args[i]));
  const Py_ssize_t count = keywords ? PyTuple_Size(keywords) : 0;
  for (Py_ssize_t i = 0; i < count; i++)
    TRY(match(&m, PyTuple_GetItem(keywords, i), args[groups + i]));
  for (int i = 0; i < entry->field_count; i++) {
    if (!values[i] && !fields[i].optional)
      return fail(BAD_TYPE, "%s needs the argument '%s'", entry->name, fields[i].name);
  }
  return OK;
}
