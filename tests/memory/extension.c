/* A C++ extension's kernel in small: it writes its argument, and no Python code sees the address. */
#include <Python.h>

static PyObject* zero_start(PyObject* self, PyObject* tensor) {
  PyObject* module = PyImport_ImportModule("torch._C");
  PyObject* base = PyObject_GetAttrString(module, "TensorBase");
  PyObject* address = PyObject_CallMethod(base, "data_ptr", "O", tensor);
  Py_DECREF(module);
  Py_DECREF(base);
  if (!address) return NULL;
  memset(PyLong_AsVoidPtr(address), 0, 128);
  Py_DECREF(address);
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"zero_start", zero_start, METH_O, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "writing_extension", NULL, 0, methods};
PyMODINIT_FUNC PyInit_writing_extension(void) { return PyModuleDef_Init(&definition); }
