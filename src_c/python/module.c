/* The module. It is linked into the same library as the cffi binding, so that both use one copy
 * of the pool's code and of its state in this process. _pool/extension.py loads it from there. */
#include "python/objects.h"

python_side python;

int attachment_parse(PyObject *tuple, attachment *parsed) {
    unsigned long long client, base;
    if (!PyArg_ParseTuple(tuple, "KKOO", &client, &base, &parsed->handle, &parsed->memory))
        return false;
    parsed->client = (shmc_client *)(uintptr_t)client;
    parsed->base = (char *)(uintptr_t)base;
    return true;
}

bool adopted_hold_parse(PyObject *arguments, adopted_hold *parsed) {
    unsigned long long hold = 0;
    bool valid = PyArg_ParseTuple(arguments, "O&KO", attachment_parse, &parsed->owner, &hold,
                                  &parsed->storage);
    parsed->hold = (shmc_hold *)(uintptr_t)hold;
    return valid;
}

PyObject *raise_status(int status) {
    PyObject *error = PyObject_CallFunction(python.error_for, "i", status);
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

void object_free(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *configure(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "OOOOOO", &python.pin_type, &python.array_type,
                          &python.put_results, &python.held_form, &python.label_of,
                          &python.error_for))
        return NULL;
    Py_INCREF(arguments); /* which keeps all of them for the life of the process */
    bool interned = (python.dtype_name = PyUnicode_InternFromString("dtype")) &&
                    (python.shape_name = PyUnicode_InternFromString("shape")) &&
                    (python.release_name = PyUnicode_InternFromString("release"));
    return interned ? none() : NULL;
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"make_shortcut", make_shortcut, METH_VARARGS, NULL},
    {"pack_short_keys", pack_short_keys, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shmcache._objects", .m_size = -1,
                                 .m_methods = functions};

static bool add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    bool added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return added;
}

PyMODINIT_FUNC PyInit__objects(void) {
    reserved_bytes_type = (PyTypeObject *)PyType_FromSpec(&reserved_bytes_spec);
    PyObject *module = reserved_bytes_type ? PyModule_Create(&definition) : NULL;
    if (module && !(add_type(module, &client_spec) && add_type(module, &pin_spec) &&
                    add_type(module, &reservation_spec)))
        Py_CLEAR(module);
    return module;
}
